"""Object stores: credentials, bad input, retries and uploads."""

import json
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from restpoint import StorageError
from restpoint._stores import Listing, store_at
from restpoint._stores.clients import find_settings
from support import processes
from support.azurite import azure_environment
from support.gcs import google_environment, nowhere_else
from support.minio import KEY, SECRET, s3_environment
from support.proxy import Proxy
from support.scripts import storage as jobs
from support.servers import free_port

MB = 1 << 20
parts = pytest.mark.parts


def every_call(store):
    return [
        store.list,
        store.walk,
        lambda: store.size("file"),
        lambda: store.read("file"),
        lambda: store.read("file", 1, 2),
        lambda: store.publish("file", b"x"),
        lambda: store.write("file", 9 * MB, [bytes(MB)] * 9),
        lambda: store.delete("file"),
    ]


def failure_of(call):
    with pytest.raises(StorageError) as raised:
        call()
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "location",
    ["s3://", "s3://bucket/../x", "s3://key:hunter2@bucket/x", "s3://key:hun/ter2@b/x", "az://box/x?sig=hunter2"],
)
def test_a_malformed_url_is_refused_without_its_secret(location):
    with pytest.raises(ValueError, match="BUCKET/PATH") as raised:
        store_at(location)
    assert "hun" not in str(raised.value)


def test_a_url_never_becomes_a_local_folder():
    with pytest.raises(ValueError, match="no store for ftp://"):
        store_at("ftp://host/run")
    with pytest.raises(ValueError, match="lost a slash"):
        store_at(Path("s3://bucket/run"))


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("restpoint._stores.")]:
        if name.endswith(("cloud", "bucket")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(StorageError, match=r"pip install 'restpoint\[cloud\]'"):
        store_at("s3://bucket/run")


@parts
@pytest.mark.parametrize(
    ("variable", "cause"), [("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"), ("AWS_ACCESS_KEY_ID", "InvalidAccess")]
)
def test_a_wrong_key_fails_with_the_cause_and_without_the_secret(minio, monkeypatch, variable, cause):
    monkeypatch.setenv(variable, "hunter2" * 2)
    for text in map(failure_of, every_call(store_at(minio.url()))):
        assert cause in text
        assert "hunter2hunter2" not in text
        assert SECRET not in text


@parts
def test_a_missing_bucket_is_not_an_empty_one(minio):
    assert all("NoSuchBucket" in failure_of(call) for call in every_call(store_at("s3://no-such-bucket/run")))


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_an_unreachable_endpoint_is_named(aim, scheme):
    endpoint = f"http://127.0.0.1:{free_port()}"
    aim(s3_environment(endpoint) | google_environment(endpoint) | azure_environment(endpoint))
    with pytest.raises(StorageError, match=rf"{scheme}://bucket/run: no answer from {endpoint} \(Connection refused"):
        store_at(f"{scheme}://bucket/run").list()


def test_a_gateway_that_answers_404_to_all_is_not_an_empty_bucket(aim):
    with Proxy() as gateway:
        gateway.rule = lambda request, forward: (404, {}, b"404 page not found")
        aim(gateway.environment)
        assert all("answered 404" in failure_of(call) for call in every_call(store_at("s3://bucket/run")))


@parts
def test_retries_ride_out_errors_and_are_bounded(minio, proxy, monkeypatch):
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "2")
    store = store_at(minio.url())
    store.publish("file", b"data")
    faults = [(503, {}, b""), None, (500, {}, b"")]
    proxy.rule = lambda request, forward: faults.pop() if faults else forward()
    assert (store.read("file"), faults) == (b"data", [])
    proxy.rule = lambda request, forward: (503, {}, b"")
    assert "answered 503" in failure_of(lambda: store.read("file"))


@parts
def test_a_read_that_breaks_off_is_never_short(minio, proxy):
    store = store_at(minio.url())
    data = os.urandom(MB)
    store.publish("file", data)
    breaks = [True]

    def cut_once(request, forward):
        status, headers, body = forward()
        return status, headers, body[: len(body) // 2] if breaks and breaks.pop() else body

    proxy.rule = cut_once
    assert store.read("file", 5, MB) == data[5:]
    assert not breaks


@parts
def test_a_create_whose_answer_was_lost_still_counts_as_won(minio, proxy):
    store = store_at(minio.url())
    store.list()
    lost = []

    def lose_first_answer(request, forward):
        answer = forward()
        if request.method == "PUT" and not lost:
            lost.append(answer[0])
            return 503, {}, b""
        return answer

    proxy.rule = lose_first_answer
    assert store.publish("name", b"same")
    assert lost == [200]
    assert not store.publish("name", b"same")


@parts
def test_parts_go_up_in_parallel(minio, proxy):
    together = threading.Barrier(3, timeout=60)

    def hold_parts(request, forward):
        if "partNumber" in request.path:
            together.wait()
        return forward()

    proxy.rule = hold_parts
    store = store_at(minio.url())
    store.write("big", 40 * MB, [bytes(4 * MB)] * 10)
    assert store.size("big") == 40 * MB


@parts
def test_an_upload_whose_source_fails_is_aborted(minio, proxy):
    def pieces():
        yield from [bytes(4 * MB)] * 10
        raise StorageError("the source failed")

    store = store_at(minio.url())
    assert "the source failed" in failure_of(lambda: store.write("big", 44 * MB, pieces()))
    assert any("uploads" in request.path for request in proxy.requests)
    assert "Uploads" not in minio.client().list_multipart_uploads(Bucket="bucket", Prefix=f"{store.split()[1]}/big")
    assert store.size("big") is None


@parts
def test_a_refused_part_stops_the_upload_and_leaves_no_file(minio, proxy):
    proxy.rule = lambda request, forward: (400, {}, b"") if "partNumber=" in request.path else forward()
    store = store_at(minio.url())
    pieces = iter([bytes(4 * MB)] * 200)
    assert "answered 400" in failure_of(lambda: store.write("big", 800 * MB, pieces))
    assert next(pieces, None)
    assert store.size("big") is None


@parts
def test_listings_go_past_a_thousand_keys(minio):
    store = store_at(minio.url())
    names = [f"{number:04d}" for number in range(1050)]
    keys = [name if int(name) % 10 else f"{name}/inner" for name in names]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.write(key, 1, [b"x"]), keys))
    listing = store.list()
    assert sorted([*listing.files, *listing.folders]) == names
    assert sorted(store.walk()) == keys


@parts
def test_the_empty_objects_that_consoles_make_for_folders_are_not_files(minio):
    store = store_at(minio.url())
    for key in ("", "inner/"):
        minio.client().put_object(Bucket=minio.bucket, Key=f"{store.split()[1]}/{key}")
    store.publish("inner/file", b"x")
    assert (store.list(), store.walk()) == (Listing({}, ["inner"]), {"inner/file": 1})


@parts
@pytest.mark.parametrize("source", ["file", "process"])
def test_a_profile_gives_keys_region_and_endpoint(minio, aim, tmp_path, source):
    config, keys = tmp_path / "config", tmp_path / "credentials"
    lines = ["[profile lab]", "region = us-east-1"]
    if source == "file":
        lines += [f"endpoint_url = {minio.endpoint}"]
        keys.write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    else:
        (tmp_path / "keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}))
        lines += [f"credential_process = cat {tmp_path}/keys.json", "services = own"]
        lines += ["[services own]", "s3 =", f"  endpoint_url = {minio.endpoint}"]
    config.write_text("\n".join(lines))
    files = {"AWS_CONFIG_FILE": str(config), "AWS_SHARED_CREDENTIALS_FILE": str(keys)}
    aim(files | {"AWS_PROFILE": "lab", "AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": minio.endpoint})
    assert find_settings("s3")["endpoint"] == minio.endpoint  # Before any request, which would go elsewhere.
    store = store_at(minio.url())
    store.write("big", 20 * MB, [bytes(20 * MB)])
    assert store.walk() == {"big": 20 * MB}


@pytest.mark.parametrize(("profile", "cause"), [({}, "no AWS credentials"), ({"AWS_PROFILE": "typo"}, "typo")])
def test_missing_credentials_are_explained(aim, profile, cause):
    environment = s3_environment(f"http://127.0.0.1:{free_port()}")
    del environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
    aim(environment | profile)
    with pytest.raises(StorageError, match=cause):
        store_at("s3://bucket/run").list()


@parts
def test_a_forked_child_gets_an_error_and_does_not_hang(minio):
    assert processes.run(jobs.list_after_fork, minio.environment, minio.url()) == 0


@parts
def test_on_azure_a_missing_container_is_not_a_missing_blob(azure):
    assert all("ontainer" in failure_of(call) for call in every_call(store_at("az://no-such-container/run")))


@parts
def test_on_azure_the_empty_blob_that_stands_for_a_folder_goes_with_its_last_file(azure):
    store = store_at(azure.url())
    for key, data in {"folder": b"", "folder/file": b"x", "file": b"x"}.items():
        store.publish(key, data)
    store.remove_folder("folder")
    assert store.size("folder") == 0
    store.delete("folder/file")
    store.remove_folder("folder")
    store.remove_folder("file")
    assert store.walk() == {"file": 1}


def test_workload_identity_federation_gets_its_token_through_google_auth(gcs, aim, tmp_path):
    (tmp_path / "token").write_text("of-the-cluster")
    account = {"type": "external_account", "audience": "test", "subject_token_type": "jwt"}
    account |= {"token_url": f"{gcs.endpoint}/token", "credential_source": {"file": str(tmp_path / "token")}}
    (tmp_path / "account.json").write_text(json.dumps(account))
    settings = {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json"), "GOOGLE_BASE_URL": gcs.endpoint}
    aim(settings | nowhere_else(gcs.endpoint))
    granted = json.dumps({"access_token": "granted", "expires_in": 3600}).encode()
    gcs.rule = lambda request, forward: (200, {}, granted) if request.path == "/token" else forward()
    store = store_at(gcs.url())
    assert store.publish("file", b"x")
    exchange, *requests = gcs.requests
    assert b"subject_token=of-the-cluster" in exchange.body
    assert {request.headers["authorization"] for request in requests} == {"Bearer granted"}
