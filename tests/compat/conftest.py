import warnings

import pytest

import oddconv.compat


@pytest.fixture
def installed():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "oddconv.compat.install")  # other tests have imported the real libraries
        oddconv.compat.install()
    yield
    oddconv.compat.uninstall()
