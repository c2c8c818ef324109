import os
import shutil
import socket

import hypothesis
import pytest
import servers
import tonnage as tn
from support import RUNS_ALL, examples

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would fetch a kernel when it is imported.

# No test may reach AWS, or use the credentials of whoever runs it. This port refuses connections.
_closed_port = socket.socket()
_closed_port.bind(("127.0.0.1", 0))
NOWHERE = f"http://127.0.0.1:{_closed_port.getsockname()[1]}"
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_EC2_METADATA_SERVICE_ENDPOINT=NOWHERE,
    AWS_ENDPOINT_URL=NOWHERE,
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    no_proxy="127.0.0.1,localhost",
)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=examples(100)
)
hypothesis.settings.load_profile("seeded")

DEVICES = ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("pinned", "cuda:0"))]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tn.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return request.param


@pytest.fixture(params=DEVICES, scope="session")
def other_device(request):
    return request.param


@pytest.fixture
def nowhere(monkeypatch, tmp_path):
    """Hides the user's settings of the hub, and gives a URL that refuses connections."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
    monkeypatch.setenv("HF_ENDPOINT", NOWHERE)
    return NOWHERE


@pytest.fixture
def serve(nowhere, tmp_path):
    """Starts a `servers.Server` with the options given. All of a test's serve the same folder."""
    started = []

    def start(**options):
        (tmp_path / "served").mkdir(exist_ok=True)
        started.append(servers.Server(tmp_path / "served", **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return servers.make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def trusted(certificate, monkeypatch):
    """A certificate for `serve(tls=...)` that the client trusts."""
    for name in ("CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.setenv(name, str(certificate[0]))
    return certificate


@pytest.fixture
def hub(serve, monkeypatch):
    """A `servers.Hub`, to which HF_ENDPOINT points."""
    hub = servers.Hub(serve())
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    yield hub
    hub.close()


@pytest.fixture(params=["minio", "garage"] if RUNS_ALL else ["minio"], scope="session")
def store(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with servers.Store(request.param, folder) as store:
        yield store
    shutil.rmtree(folder)


@pytest.fixture
def bucket(store, nowhere, monkeypatch):
    """A new `servers.Bucket`, with AWS's variables set for it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET)
    monkeypatch.setenv("AWS_REGION", servers.REGION)
    return servers.Bucket(store)


@pytest.fixture
def proxy(bucket, serve, monkeypatch):
    """A `servers.Server` in front of `bucket`, to which AWS_ENDPOINT_URL points."""
    proxy = serve(upstream=bucket.store)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    return proxy
