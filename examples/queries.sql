-- DuckDB queries over a run's results. In that folder: duckdb < queries.sql

CREATE VIEW corrected AS FROM 'corrected/**/*.parquet';
CREATE VIEW corrections AS FROM 'corrections/**/*.parquet';
CREATE VIEW posteriors AS FROM 'posteriors/**/*.parquet';
CREATE VIEW alarms AS FROM 'alarms/**/*.parquet';

-- The alarms that are still open.
SELECT device, channel, kind, time AS since, message
FROM alarms
WHERE id NOT IN (SELECT id FROM alarms WHERE state = 'cleared')
ORDER BY since;

-- Each drifted sensor's latest bias.
SELECT device, channel, bias, bias_lo, bias_hi
FROM (FROM posteriors QUALIFY row_number() OVER (PARTITION BY device, channel ORDER BY "end" DESC) = 1)
WHERE verdict = 'drifted'
ORDER BY device, channel;

-- Which kinds of sensor drift most often, and which can seldom be judged.
SELECT channel, avg((verdict = 'drifted')::INT) AS drifted, avg((verdict = 'unknown')::INT) AS unknown
FROM posteriors
GROUP BY channel
ORDER BY drifted DESC;

-- The readings behind one of the simulated channels, from the audit trail.
SELECT c.device, c.time, c.flow_m3h, c.flow_m3h * coalesce(k.gain, 1) + coalesce(k."offset", 0) AS raw
FROM corrected AS c
ASOF LEFT JOIN (FROM corrections WHERE channel = 'flow_m3h') AS k ON c.device = k.device AND c.time >= k.valid_from
ORDER BY c.device, c.time;
