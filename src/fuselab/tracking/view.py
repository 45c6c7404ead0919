"""The saved view of MLflow's runs. Without one the table shows no metric, and the chart tab a bar chart of each."""

import json

from mlflow import MlflowClient

from fuselab.spec.config import Tracking
from fuselab.tracking import store

NAME = "fuselab"
VIEW_TAG = f"mlflow.sharedViewState.{NAME}"
KIND_TAG = "mlflow.experimentKind"  # without it, an experiment opens on the page for generative AI
# In pixels. All up to the precision fit the 763 that a laptop has left while MLflow's assistant is open.
WIDTHS = {
    "attributes.`Run Name`": 205,
    "runDateAndNestInfo": 40,  # it cannot be hidden or moved, and starts with the tick or the cross
    "tags.`status`": 85,
    "metrics.`latency_ms`": 98,
    "metrics.`speedup`": 84,
    "metrics.`rel_error`": 90,
    "params.`precision`": 86,
    "tags.`label`": 190,
    "params.`variant`": 170,
    "params.`workload`": 150,
    "params.`shape`": 150,
    "tags.`cause`": 600,
    "tags.`disturbed`": 300,
    "tags.`machine`": 150,
    **{f"metrics.`{name}`": 120 for name in ("batch", "in_features", "out_features", "level", "problem", "sample")},
    "tags.`run`": 150,
}
CHARTED = ("latency_ms", "speedup")  # each against batch
CHARTS_SECTION = {"uuid": NAME, "name": "Against batch", "display": True, "isReordered": True, "columns": 1}
# MLflow puts its bar charts into the section of this name, which starts folded.
BARS_SECTION = {"uuid": "bars", "name": "Model metrics", "display": False, "isReordered": False}


def _chart(metric: str) -> dict[str, object]:
    """Describes a chart with a point for each run. It is a line chart, since MLflow's scatter has no log scale."""
    return {
        "uuid": metric,
        "type": "LINE",
        "metricSectionId": CHARTS_SECTION["uuid"],
        "metricKey": metric,
        "selectedMetricKeys": [metric],
        "yAxisKey": "metric",
        "scaleType": "log",
        "xAxisKey": "metric",
        "selectedXAxisMetricKey": "batch",
        "useGlobalXaxisKey": False,
        "displayPoints": True,
        "lineSmoothness": 0,
    }


def _state() -> dict[str, object]:
    return {
        "selectedColumns": list(WIDTHS),
        "columnOrder": list(WIDTHS),
        "columnWidths": WIDTHS,
        "runsHiddenMode": "SHOW_ALL",  # or only the first ten are drawn
        "compareRunCharts": [_chart(metric) for metric in CHARTED],
        "compareRunSections": [CHARTS_SECTION, BARS_SECTION],
        "isAccordionReordered": True,
    }


def save(client: MlflowClient, experiment: str) -> None:
    """Saves the view as a tag of the MLflow experiment, and gives that a kind if it has none."""
    view = json.dumps({"name": NAME, "createdAt": 0, "state": json.dumps(_state())})
    tags = client.get_experiment(experiment).tags
    if tags.get(VIEW_TAG) != view:
        client.set_experiment_tag(experiment, VIEW_TAG, view)
    if KIND_TAG not in tags:
        client.set_experiment_tag(experiment, KIND_TAG, "custom_model_development")


def link(tracking: Tracking) -> str:
    """Saves the view, and returns the address of the table of MLflow runs with that view."""
    with store.opened(tracking) as (client, experiment):
        save(client, experiment)
        address = store.web_address(tracking, client, experiment)
    runs = f"{address}/#/experiments/{experiment}/runs"
    return f"{runs}?workflowType=machine_learning&viewStateShareKey={NAME}"
