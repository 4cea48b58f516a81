"""A script that makes one call to Kaggle's client: JSON on standard input, JSON on standard output.

It runs as a subprocess because importing the client reads the credentials, and can print them or
exit. The client's command line is not used, as it discards the error message of a response.
"""

import contextlib
import json
import os
import re
import sys
import time
from http import HTTPStatus
from typing import Any

# The polling interval doubles from the first value up to the second.
INITIAL_POLL_INTERVAL_SECONDS = 2
MAX_POLL_INTERVAL_SECONDS = 60

# A URL's query string, the credential of an Authorization header, or any token-like string.
SECRET_PATTERN = r"(?<=\?)\S+|(?<=Bearer )\S+|(?<=Basic )\S+|[\w+=]{32,}"

JsonObject = dict[str, Any]


def download_archive(api: Any, competition: str, output_directory: str) -> JsonObject:
    api.competition_download_files(competition, output_directory, quiet=True)
    return {}


def upload_submission(api: Any, competition: str, path: str, message: str) -> JsonObject:
    # An old client, such as that of Colab's and Kaggle's images, uploads but cannot get the score.
    if not hasattr(api, "get_submission"):
        return {"error": "outdated", "reason": ""}
    if _takes_only_notebooks(api, competition):
        return {"error": "notebooks_only", "reason": ""}
    response = api.competition_submit(path, message, competition, quiet=True)
    # A rejection can have status 200. Its response then has a message and no submission id.
    if not response.ref:
        return {"error": "refused", "status": HTTPStatus.OK, "reason": response.message or ""}
    return {"submission_id": response.ref}


def wait_for_score(api: Any, submission_id: int, timeout_seconds: float) -> JsonObject:
    """Poll until the submission is scored or has failed. Raise TimeoutError at the timeout."""
    from requests import HTTPError

    deadline = time.monotonic() + timeout_seconds
    interval_seconds = INITIAL_POLL_INTERVAL_SECONDS
    while True:
        try:
            submission = api.get_submission(submission_id)
        except HTTPError as error:
            # A new submission returns 404 until Kaggle has indexed it.
            if _parse_error_response(error.response)["status"] != HTTPStatus.NOT_FOUND:
                raise
        else:
            if submission.status.name in ("COMPLETE", "ERROR"):
                return {
                    "failed": submission.status.name == "ERROR",
                    "reason": submission.error_description or "",
                    "public": _parse_score(submission.public_score),
                    "private": _parse_score(submission.private_score),
                }
        if time.monotonic() >= deadline:
            raise TimeoutError(f"no score after {timeout_seconds:g} s")
        time.sleep(interval_seconds)
        interval_seconds = min(2 * interval_seconds, MAX_POLL_INTERVAL_SECONDS)


def _takes_only_notebooks(api: Any, competition: str) -> bool:
    """Return False if Kaggle refuses to say, as the upload then gets the more specific error."""
    from kagglesdk.competitions.types.competition_api_service import ApiGetCompetitionRequest
    from requests import HTTPError

    request = ApiGetCompetitionRequest()
    request.competition_name = competition
    with contextlib.suppress(HTTPError), api.build_kaggle_client() as client:
        response = client.competitions.competition_api_client.get_competition(request)
        return bool(response.is_kernels_submissions_only)
    return False


def _parse_score(text: str | None) -> float | None:
    return float(text) if text else None


def _parse_error_response(response: Any) -> JsonObject:
    """Return the status and message, from the top level of the body or from its `error` object."""
    try:
        body = response.json()
        if isinstance(body.get("error"), dict):
            body = body["error"]
    except (ValueError, AttributeError):
        body = {}
    status = body.get("code") if response.ok else response.status_code
    return {"error": "refused", "status": status, "reason": str(body.get("message") or "")}


def _redact_secrets(api: Any, text: str) -> str:
    """Return `text` with the configured credentials and SECRET_PATTERN replaced by asterisks."""
    secrets = [api.config_values.get(name) for name in ("key", "token")]
    secrets += [os.environ.get(name) for name in ("KAGGLE_KEY", "KAGGLE_API_TOKEN")]
    patterns = [re.escape(secret) for secret in secrets if secret]
    return re.sub("|".join([*patterns, SECRET_PATTERN]), "***", text)


def run_action(action: str, arguments: JsonObject) -> JsonObject:
    """Return the result of the function named `action`, or an object with the key `error`."""
    import requests
    from kaggle import api

    functions: dict[str, Any] = {
        function.__name__: function
        for function in (download_archive, upload_submission, wait_for_score)
    }
    try:
        api.authenticate()
        result: JsonObject = functions[action](api, **arguments)
    except SystemExit:  # The client exits when it finds no credentials.
        result = {"error": "refused", "status": HTTPStatus.UNAUTHORIZED, "reason": ""}
    except requests.HTTPError as error:
        result = _parse_error_response(error.response)
    except (requests.ConnectionError, requests.Timeout):
        result = {"error": "unreachable", "reason": ""}
    except Exception as error:
        result = {"error": "client", "reason": f"{type(error).__name__}: {error}"}
    if "reason" in result:
        result["reason"] = _redact_secrets(api, result["reason"])
    return result


def main() -> None:
    # In its verbose modes, the client buffers a whole download in memory to print it.
    for name in ("VERBOSE", "VERBOSE_OUTPUT"):
        os.environ.pop(name, None)
    with contextlib.redirect_stdout(sys.stderr):
        result = run_action(**json.load(sys.stdin))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
