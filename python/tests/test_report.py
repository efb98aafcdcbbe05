"""The pages, in headless Chromium with no network."""

import csv
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import command, written
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert path, "Chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking", "--disable-gpu"]
        )


@pytest.fixture
def show(browser):
    """Opens a file. Any request, dialog or complaint fails the test."""
    context, troubles = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error.message))
    page.on("dialog", lambda dialog: troubles.append(dialog.message) or dialog.dismiss())
    page.on(
        "request", lambda request: request.url.startswith(("file:", "blob:", "data:")) or troubles.append(request.url)
    )
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    context.close()
    assert troubles == []


def reported(show, folder, flags=""):
    return show(folder / command(folder, f"report . {flags}")["report"])


def column(page, number, within="#worklist"):
    return page.locator(f"{within} tbody td:nth-child({number})").all_text_contents()


def exported(page):
    with page.expect_download() as download:
        page.click("#export")
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def charts(page, device, channel):
    find = (
        "([device, channel]) => unpack(sensors.find((one) => one.device.id === device && one.channel.name === channel))"
    )
    return page.evaluate(find, [device, channel])


def test_the_worklist_is_what_the_run_found_and_sorts_filters_and_exports(fleet, show):
    page, summary = reported(show, fleet / "results"), json.loads((fleet / "results/run.json").read_text())["summary"]
    expected = [(one["device"], one["channel"]) for one in summary["attention"] if one["kind"] == "drift"]
    rows = [row for row in exported(page) if row["state"] == "drift"]
    assert [(row["device"], row["channel"]) for row in rows] == expected != []
    assert list(zip(column(page, 1), column(page, 2)))[: len(expected)] == expected
    raised = written(fleet / "results/alarms", "time").query("kind == 'drift'").groupby(["device", "channel"]).last()
    for row, one in zip(rows, [one for one in summary["attention"] if one["kind"] == "drift"]):
        assert float(row["bias"]) == pytest.approx(one["bias"], abs=0.01 * one["tolerance"])
        assert float(row["tolerance"]) == pytest.approx(one["tolerance"], rel=1e-5)
        assert pd.Timestamp(row["since"], tz="UTC") == raised.time[row["device"], row["channel"]]

    for is_falling in True, False:
        page.locator("#worklist").get_by_role("button", name=re.compile("^Bias( [↑↓])?$")).click()
        biases = [float(text.replace("−", "-")) for text in column(page, 4)]
        assert biases == sorted(biases, reverse=is_falling)
    device, channel = expected[0]
    page.fill("#filter", f"{device.upper()} {channel}")
    assert (column(page, 1), column(page, 2), len(exported(page))) == ([device], [channel], 1)
    expect(page.locator("#map tbody a")).to_have_count(1)
    page.fill("#filter", "")
    page.select_option("#view", "all")
    assert (len(exported(page)), len(column(page, 1))) == (64, 25)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert len(column(page, 1)) == 64
    share = f"({summary['conformal_coverage']:.0%})"
    expect(page.locator("#coverage")).to_contain_text(f"of {summary['conformal_episodes']} {share}")


def test_a_sensor_opens_from_the_worklist_and_from_the_map_and_back(fleet, show):
    page = reported(show, fleet / "results")
    device, channel = column(page, 1)[0], column(page, 2)[0]
    page.locator("#worklist tbody a").first.click()
    expect(page.locator("#sensor h1")).to_have_text(f"{device}: {channel}")
    expect(page.locator("#sensor canvas")).to_have_count(3)
    expect(page.locator("#sensor")).to_contain_text("drift alarm raised")
    page.locator("#sensor .u-over").first.hover()
    expect(page.locator("#sensor .readout").first).to_contain_text("bias")
    page.go_back()
    expect(page.locator("#worklist")).to_be_visible()
    page.locator("#map tbody a").last.click()
    expect(page.locator("#sensor .lead")).to_contain_text("Healthy")
    page.click("#back")
    expect(page.locator("#map")).to_be_visible()
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.parametrize(
    "flags",
    ["", "--set output.files=csv", "--set output.files=arrow --set output.by_date=true", "--hindsight", "--time step"],
)
def test_the_charts_hold_the_readings_and_the_estimates(fleet, field, show, tmp_path, flags):
    field.assign(step=field.groupby(["device", "episode"]).cumcount()).to_parquet(tmp_path / "field.parquet")
    worst = command(tmp_path, f"run --input field.parquet --model {fleet}/model --out out {flags}")["attention"][0]
    detail = charts(reported(show, tmp_path / "out"), worst["device"], worst["channel"])
    readings = field[field.device == worst["device"]][worst["channel"]].to_numpy()[:: detail["rowStride"]]
    np.testing.assert_allclose(np.add(detail["corrected"], detail["errors"]), readings, atol=0.02 * worst["tolerance"])
    assert np.abs(detail["errors"]).max() > worst["tolerance"]
    assert (len(detail["episodes"]), detail["bias"][0][-1]) == (
        24,
        pytest.approx(worst["bias"], abs=0.01 * worst["tolerance"]),
    )


def test_anchors_gaps_and_rejected_rows_are_told(fleet, field, show, tmp_path):
    truth = pd.read_parquet(fleet / "drift.parquet").query("episode == 20 and channel == 'flow_m3h'")
    times = field[field.episode == 21].groupby("device").time.min()
    truth.assign(time=truth.device.map(times), kind="measured").drop(columns="episode").to_csv(
        tmp_path / "visits.csv", index=False
    )
    name = field.device[0]
    field.loc[(field.device == name) & (field.episode > 21), "bearing_c"] = np.nan
    field.loc[7, "time"] = pd.NaT
    field.to_parquet(tmp_path / "field.parquet")
    command(tmp_path, f"run --input field.parquet --model {fleet}/model --out out --anchors visits.csv")
    page = reported(show, tmp_path / "out")
    expect(page.locator("#coverage")).to_contain_text(re.compile(r"held the bias that it found in \d of 8"))
    expect(page.locator("#quality")).to_contain_text("1 rejected")
    expect(page.locator("#quality")).to_contain_text("8.3%")
    expect(page.locator("#unjudged tr", has_text=name).filter(has_text="bearing_c")).to_contain_text("few or no values")
    assert "measured" in [event["kind"] for event in charts(page, name, "flow_m3h")["events"]]


def test_names_are_text_whatever_they_hold(fleet, field, show, tmp_path):
    nasty = '=1+1</script><img src=x onerror="alert(1)"><!--'
    for name in "reference", "field":
        logs = pd.read_parquet(fleet / f"{name}.parquet")
        logs = logs.rename(columns={"flow_m3h": nasty, "bearing_c": "__proto__"}).assign(
            device=nasty + logs.device.astype(str)
        )
        logs.to_parquet(tmp_path / f"{name}.parquet")
    command(tmp_path, "train reference.parquet --model model --method linear --actions speed_command,valve_command")
    command(tmp_path, "run --input field.parquet --model model --set output.files=csv --out", "<b>out")
    page = reported(show, tmp_path / "<b>out")
    page.select_option("#view", "all")
    assert page.title() == "Sensor drift: <b>out" and all(name.startswith(nasty) for name in column(page, 1))
    assert {row["device"] for row in exported(page)} == {f"'{nasty}{name}" for name in field.device}
    page.locator("#worklist tbody a", has_text="onerror").first.click()
    expect(page.locator("#sensor canvas")).to_have_count(3)
    assert page.locator("#sensor h1").text_content().count(nasty) == 2 and page.locator("img").count() == 0

    command(
        tmp_path,
        "evaluate reference.parquet --model model --report page.html --devices",
        logs.device[0].replace(field.device[0], pd.read_parquet(fleet / "reference.parquet").device[0]),
    )
    page = show(tmp_path / "page.html")
    page.fill("#filter", "onerror")
    assert column(page, 1, "#channels") == [nasty] and len(exported(page)) == 9
    page.locator("#channels tbody a").click()
    expect(page.locator("#families h2")).to_have_text(f"{nasty}, by kind of drift")
    expect(page.locator("#families canvas")).to_have_count(1)


def test_an_empty_run_says_so(fleet, show, tmp_path):
    expect(reported(show, tmp_path).get_by_role("note")).to_contain_text("no results yet")
    command(fleet, f"run --input field.parquet --model model --out {tmp_path}/none --devices nobody")
    expect(reported(show, tmp_path / "none").get_by_role("note")).to_contain_text("The run is empty")
