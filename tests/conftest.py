"""Keeps tests out of the user's compile cache, runs the verifiers, and lets CI skip no test."""

import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TILEWRIGHT_VERIFY", "1")
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


def fail_if_skipped_in_ci(report):
    """CI installs every tool, so a skip there means that something went untested."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"no test may be skipped in CI. {report.longrepr[-1]}"
    return report


def pytest_collection_modifyitems(items):
    """The longest start first, so that no worker is left with them at the end."""
    items.sort(key=lambda item: item.path.parent.name != "windows")
