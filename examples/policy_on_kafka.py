"""A policy that acts on corrected rows from a topic.

    pip install confluent-kafka
    undrift run pipelines/kafka.toml --to kafka://127.0.0.1:9092/corrected &
    python examples/policy_on_kafka.py 127.0.0.1:9092 corrected

It prints a command whenever a simulated station's flow leaves its band.
"""

import argparse
import collections
import json
from collections.abc import Iterator
from typing import Any

from confluent_kafka import Consumer, KafkaException

LOW_FLOW, HIGH_FLOW = 45.0, 75.0
# After a crash, undrift sends the rows since its last checkpoint again, with the ids that they had.
IDS_KEPT = 1_000_000


def rows(consumer: Consumer, patience: float) -> Iterator[dict[str, Any]]:
    """Each row once, until the topic has been quiet for so many seconds."""
    seen: collections.OrderedDict[str, None] = collections.OrderedDict()
    while (message := consumer.poll(patience)) is not None:
        if message.error():
            raise KafkaException(message.error())
        row = json.loads(message.value() or "")
        if row["undrift_id"] not in seen:
            seen[row["undrift_id"]] = None
            if len(seen) > IDS_KEPT:
                seen.popitem(last=False)
            yield row


def policy(flow: float) -> str:
    return "open" if flow < LOW_FLOW else "throttle" if flow > HIGH_FLOW else "hold"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("broker")
    parser.add_argument("topic")
    parser.add_argument("--patience", type=float, default=-1, help="stop after so many quiet seconds")
    given = parser.parse_args()

    consumer = Consumer({"bootstrap.servers": given.broker, "group.id": "policy", "auto.offset.reset": "earliest"})
    consumer.subscribe([given.topic])
    commands: dict[str, str] = {}
    try:
        for row in rows(consumer, given.patience):
            # A late row is of the past, and a missing value is null.
            if row["status"] == "late" or row.get("flow_m3h") is None:
                continue
            command = policy(row["flow_m3h"])
            if command != commands.get(row["device"]):
                commands[row["device"]] = command
                print(json.dumps({"device": row["device"], "time": row["time"], "command": command}), flush=True)
    finally:
        consumer.close()


if __name__ == "__main__":
    main()
