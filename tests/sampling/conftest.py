import pytest

from tests.sampling.toys import METHODS


@pytest.fixture(params=METHODS)
def method(request):
    """The contract: a test that takes this runs for every sampling callback."""
    return request.param
