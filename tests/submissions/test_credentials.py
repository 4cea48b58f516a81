import pytest

pytestmark = pytest.mark.usefixtures("kaggle")


def test_notebook_token_is_listed_first_and_only_in_a_kaggle_notebook(project, monkeypatch):
    def list_sources():
        return project.run_json("doctor", "--no-trial")["credentials"]

    monkeypatch.setenv("KAGGLE_API_V1_TOKEN", "token.txt")
    assert list_sources() == ["KAGGLE_USERNAME and KAGGLE_KEY"]
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setenv("KAGGLE_DATA_PROXY_URL", "http://127.0.0.1")
    assert list_sources() == ["KAGGLE_API_V1_TOKEN", "KAGGLE_USERNAME and KAGGLE_KEY"]
