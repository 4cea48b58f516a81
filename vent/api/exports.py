"""The public names of `vent.api`."""

from vent.analysis.doctor import doctor
from vent.api.analysis import compare, importance
from vent.api.prediction import ensemble, export_onnx, export_run, import_run, load, predict
from vent.api.scores import runs, score
from vent.api.training import cv, features, fit, tune
from vent.api.visualization import plot_breath, plot_data, plot_runs, plot_sequence, report
from vent.couplets.checker import check_couplet
from vent.couplets.entry_points import couplet_writer, score_couplets, train_couplets
from vent.features.expressions import change, lag, running_sum
from vent.models.head import Head
from vent.pipeline.prediction.predictor import Predictor
from vent.pipeline.runs.cleaning import clean
from vent.pipeline.tasks.scaffolding import init
from vent.runtime.errors import VentError
from vent.submissions.bundle import bundle
from vent.submissions.kaggle import download, submit
from vent.submissions.predictions import score_file
from vent.ventilator.features import lung_flags
from vent.ventilator.postprocess import match
from vent.ventilator.simulator import simulate

__all__ = [
    "Head",
    "Predictor",
    "VentError",
    "bundle",
    "change",
    "check_couplet",
    "clean",
    "compare",
    "couplet_writer",
    "cv",
    "doctor",
    "download",
    "ensemble",
    "export_onnx",
    "export_run",
    "features",
    "fit",
    "import_run",
    "importance",
    "init",
    "lag",
    "load",
    "lung_flags",
    "match",
    "plot_breath",
    "plot_data",
    "plot_runs",
    "plot_sequence",
    "predict",
    "report",
    "running_sum",
    "runs",
    "score",
    "score_couplets",
    "score_file",
    "simulate",
    "submit",
    "train_couplets",
    "tune",
]
