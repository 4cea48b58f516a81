"""Installs the package vent, four of whose subpackages lie at the top of the repository."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
PACKAGE_DIRECTORIES = {
    "vent": "vent",
    "vent.features": "features",
    "vent.models": "models",
    "vent.pipeline": "pipeline",
    "vent.submissions": "submissions",
}
PACKAGES = [
    *PACKAGE_DIRECTORIES,
    *(
        f"{package}.{subpackage}"
        for package, directory in PACKAGE_DIRECTORIES.items()
        for subpackage in find_packages(ROOT / directory)
    ),
]

setup(
    name="vent-kaggle",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "vent/__init__.py").read_text("utf-8"))[0],
    description="A workbench for tables of sequences, such as Kaggle's ventilator breaths",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    # vent is developed on .python-version, the newest that TensorFlow is built for. It must also
    # install in Kaggle's and Colab's notebooks, whose Python users cannot choose.
    python_requires=">=3.13",
    packages=PACKAGES,
    package_dir=PACKAGE_DIRECTORIES,
    package_data={
        "vent": ["py.typed"],
        "vent.pipeline.tasks": ["templates/*"],
        "vent.submissions": ["templates/*"],
        "vent.ventilator": ["templates/*"],
        "vent.analysis": ["*.html", "*.js"],
    },
    install_requires=[
        "arro3-io>=0.6,<1",  # for pandas' Feather files with a missing category
        "click>=8.2,<9",
        "cloudpickle>=3,<4",
        "fastexcel>=0.14,<1",
        "filelock>=3.30,<5",  # for fallback_to_soft
        "joblib>=1.4,<2",
        "keras>=3.12,<4",
        "lightgbm>=4.5,<5",
        "msgspec>=0.23,<1",
        "numba>=0.61,<1",
        "numpy>=2.0,<3",
        "opencc>=1.1.9,<2",
        "pandas>=2.2,<4",
        "pip>=23",  # `vent bundle` runs it, and an environment that uv creates lacks it
        "platformdirs>=4.2,<5",
        "plotly>=5.24,<8",
        "polars>=2.0,<3",
        "psutil>=5.9,<8",
        "pypinyin>=0.53,<1",
        "rich>=13.9,<16",
        "sacrebleu>=2.4,<3",
        "scikit-learn>=1.6,<2",
        "scipy>=1.13,<2",
        "tensorflow>=2.20,<3",
        "tqdm>=4.66,<5",
        "tshet-uinh>=0.1,<1",
        "xxhash>=3.5,<5",
    ],
    extras_require={
        "jax": ["jax>=0.6,<1"],
        "kaggle": ["kaggle>=2.2.5,<3", "six>=1.16"],  # the client imports six without declaring it
        "onnx": ["onnx>=1.17,<2", "onnxruntime>=1.20,<2", "tf2onnx>=1.17,<2"],
        "ray": ["ray>=2.45,<3"],
        "tune": ["optuna>=4.2,<6", "sqlalchemy>=2"],
        "dev": [
            "hypothesis",
            "ipykernel",
            "mypy",
            "nbclient",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "xlsxwriter",
        ],
    },
    entry_points={"console_scripts": ["vent = vent.cli.main:main"]},
)
