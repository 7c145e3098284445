import pytest

from paceline.models.data.loading import load
from paceline.search.tracking import tracking_uri
from paceline.search.tracking.client import connect
from tests.search.tracking.mirrored import trained


@pytest.fixture
def client(database):
    """Of the default store."""
    return connect(tracking_uri())


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    dataset, read_test = load("digits")
    predictor = trained("sresnet", dataset, "standardised_svm@0.01", depth=4, width=4, dense=8, epochs=1)
    predictor.save(folder := tmp_path_factory.mktemp("winner"))
    return predictor, folder, read_test()
