"""Whole runs, heads and exports on MinIO, Azurite, a stub of GCS, a real FUSE mount, and a mount that lacks most."""

import json
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import load

import restpoint
from restpoint._stores import store_at
from support import processes
from support.cli import cli
from support.minio import SECRET, Minio, s3_environment
from support.mounts import take_features_away
from support.proxy import Proxy
from support.scripts import storage as jobs
from support.servers import free_port

parts = pytest.mark.parts
REAL = [pytest.param(kind, marks=parts) for kind in ("minio", "azure", "rclone")]
BUCKETS = ["gcs", *REAL[:2]]


@pytest.fixture(params=["bare mount", "gcs", *REAL])
def root(request, tmp_path, monkeypatch):
    if request.param in ("minio", "azure", "gcs"):
        return request.getfixturevalue(request.param).url()
    if request.param == "rclone":
        return str(request.getfixturevalue("rclone") / tmp_path.name)
    take_features_away(monkeypatch, tmp_path)
    return str(tmp_path / "root")


def cloud_settings():
    """The settings that the `root` fixture has made, for a child process."""
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_"))}


def steps_in(run):
    return [checkpoint.step for checkpoint in restpoint.checkpoints(run)]


def logged_steps(run):
    return [json.loads(line)["step"] for line in store_at(run).read("metrics.jsonl").splitlines()]


@pytest.mark.parametrize("root", ["gcs", *REAL], indirect=True)
@pytest.mark.slow
def test_train_kill_resume_prune_verify_export(root):
    run = f"{root}/run"
    killed = processes.run(jobs.train_until_killed, cloud_settings(), run, 10, "checkpoint-6/restpoint.json")
    assert killed == -signal.SIGKILL
    assert steps_in(run) == [2, 4]
    weights, first = jobs.resume_and_train(run, 10)
    assert first == 4
    assert jobs.same(weights, jobs.unbroken(10))
    assert (steps_in(run), logged_steps(run)) == ([2, 4, 6, 8, 10], [*range(1, 11)])
    for command in (["prune", run, "--keep", 2], ["verify", run], ["export", run, f"{root}/export"], ["ls", run]):
        done = cli(*command)
        assert done.code == 0, done
    assert store_at(run).list().folders == [".restpoint", "checkpoint-10", "checkpoint-8"]
    assert jobs.same(load(store_at(root).read("export/model.safetensors")), weights)
    assert cli("diff", run, f"{root}/export").code == cli("verify", f"{root}/export").code == 0


def test_a_run_is_followed_scored_pinned_edited_and_averaged(root):
    run, keep = f"{root}/run", restpoint.Keep(last=1, lowest={"score": 2})
    jobs.resume_and_train(run, 2, every=1, config={"part": 1})
    follower = restpoint.follow(run, timeout=0)
    next(follower).log(score=3)
    jobs.resume_and_train(run, 5, every=1, keep=1, config={"part": 2}, apply_edits=True)
    for checkpoint in follower:
        checkpoint.log(score=abs(checkpoint.step - 3.2))
    restpoint.open(run, step=1).pin("first")
    restpoint.prune(run, keep)
    assert {each.step: each.config["part"] for each in restpoint.checkpoints(run)} == {1: 1, 3: 2, 4: 2, 5: 2}
    mean = restpoint.open(restpoint.open(run, step="lowest:score").export(f"{root}/mean", average=2)).weights()
    best = [restpoint.open(run, step=step).weights() for step in (3, 4)]
    assert jobs.same(dict(mean), {name: (best[0][name] + best[1][name]) / 2 for name in best[0]})


def test_a_run_resumes_and_thins_and_says_once_what_it_cannot_promise(root, said):
    for total in (4, 8):
        weights, first = jobs.resume_and_train(root, total, keep=restpoint.Keep(last=3, full=1))
    assert first == 4
    assert jobs.same(weights, jobs.unbroken(8))
    assert (steps_in(root), logged_steps(root)) == ([4, 6, 8], [*range(1, 9)])
    assert {key.partition("/")[0] for key in store_at(root).walk() if "/state/" in key} == {"checkpoint-8"}
    assert said().count("One writer cannot be guaranteed") == ("://" not in root)


@pytest.mark.parametrize("root", BUCKETS, indirect=True)
@pytest.mark.parametrize(
    ("method", "ending", "resumed"),
    [("write", "checkpoint-4/model.safetensors", 2), ("delete", "checkpoint-2/model.safetensors", 4)],
)
def test_a_kill_that_leaves_a_marker_of_absent_files_blocks_no_later_start(root, method, ending, resumed):
    assert processes.run(jobs.train_until_killed, cloud_settings(), root, 6, ending, method, keep=1) == -signal.SIGKILL
    weights, first = jobs.resume_and_train(root, 6, keep=1)
    assert first == resumed
    assert jobs.same(weights, jobs.unbroken(6))
    assert store_at(root).list().folders == [".restpoint", "checkpoint-6"]


@parts
@pytest.mark.parametrize("cause", ["fails its checksum", "bytes", "is missing"])
def test_damage_in_a_bucket_is_found_and_passed_over(minio, cause):
    run, key = minio.url(), "checkpoint-4/model.safetensors"
    jobs.resume_and_train(run, 4)
    store, weights = store_at(run), restpoint.open(run).weights()
    data = store.read(key)
    store.delete(key)
    if cause != "is missing":
        data = data[:-1] + (b"" if cause == "bytes" else bytes([data[-1] ^ 1]))
        store.write(key, len(data), [data])
    with pytest.raises(restpoint.DamagedError, match=cause):
        dict(weights)
    weights, first = jobs.resume_and_train(run, 6)
    assert first == 2
    assert jobs.same(weights, jobs.unbroken(6))


def test_a_head_is_saved_again_and_loaded(root):
    model, other = jobs.new_state()["model"], jobs.new_state()["model"]
    for _ in range(2):
        torch.nn.init.normal_(model[2].weight)
        restpoint.save_head(f"{root}/head.safetensors", model, modules=["2"])
    restpoint.load_head(f"{root}/head.safetensors", other)
    assert jobs.same(other.state_dict(), model.state_dict())


def test_an_export_is_written_and_never_put_at_risk(root):
    jobs.resume_and_train(f"{root}/run", 4)
    restpoint.open(f"{root}/run", step=2).export(f"{root}/export")
    with pytest.raises(restpoint.CheckpointError, match="Export to a new folder"):
        restpoint.open(f"{root}/run").export(f"{root}/export", overwrite=True)
    assert jobs.same(load(store_at(root).read("export/model.safetensors")), jobs.unbroken(2))
    assert cli("verify", f"{root}/export").code == 0


@parts
def test_a_save_outlasts_a_server_that_stops_in_mid_upload(tmp_path, aim):
    with Minio(tmp_path) as minio, Proxy(minio.port) as proxy:
        aim(proxy.environment)
        stopped, refused = threading.Event(), threading.Semaphore(0)

        def stop_at_second_part(request, forward):
            if "partNumber=2" in request.path and not stopped.is_set():
                stopped.set()
                minio.kill()
                for _ in range(3):
                    refused.acquire(timeout=5)
                minio.start()
                return None
            try:
                return forward()
            except OSError:
                refused.release()

        proxy.rule = stop_at_second_part
        run = minio.url()
        weights, _ = jobs.resume_and_train(run, 2, width=1500, every=1, keep=1)
        assert stopped.is_set()
        assert steps_in(run) == [2]
        assert cli("verify", run).code == 0
        assert jobs.same(dict(restpoint.open(run).weights()), weights)


@parts
def test_a_long_outage_fails_the_run_and_is_taken_neither_for_emptiness_nor_damage(minio, proxy, monkeypatch):
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "0.5")
    run, working = minio.url(), proxy.rule
    jobs.resume_and_train(run, 4, keep=2)
    before = {key: size for key, size in store_at(run).walk().items() if key.startswith("checkpoint-")}
    for broken in ("list-type", "checkpoint-4/restpoint.json", "checkpoint-4/model.safetensors", "checkpoint-6/state"):
        proxy.rule = lambda request, forward, broken=broken: (503, {}, b"") if broken in request.path else forward()
        with pytest.raises(restpoint.StorageError, match="503"):
            jobs.resume_and_train(run, 6, keep=1)
        proxy.rule = working
        now = store_at(run).walk()
        assert {key: size for key, size in now.items() if key.startswith(("checkpoint-2", "checkpoint-4"))} == before
    weights, first = jobs.resume_and_train(run, 6)
    assert first == 4
    assert jobs.same(weights, jobs.unbroken(6))


@parts
@pytest.mark.parametrize("cause", ["SignatureDoesNotMatch", "NoSuchBucket", "Connection refused"])
def test_bad_input_fails_on_entering(minio, aim, monkeypatch, cause):
    run = "s3://no-such-bucket/run" if cause == "NoSuchBucket" else minio.url()
    if cause == "SignatureDoesNotMatch":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "x")
    if cause == "Connection refused":
        aim(s3_environment(f"http://127.0.0.1:{free_port()}"))
    with pytest.raises(restpoint.StorageError, match=cause):
        jobs.resume_and_train(run, 2, each=lambda run, step: pytest.fail("it trained"))
    done = cli("ls", run)
    assert (done.code, cause in done.err, SECRET in done.err) == (1, True, False)


@parts
def test_of_two_racing_writers_one_trains(minio):
    run, barrier, results = minio.url(), processes.context.Barrier(2), processes.context.SimpleQueue()
    racers = [processes.start(jobs.race, minio.environment, run, 4, barrier, results) for _ in range(2)]
    assert [processes.finish(racer) for racer in racers] == [0, 0]
    assert sorted(results.get() for _ in racers) == ["busy", "trained"]
    assert steps_in(run) == [2, 4]


@parts
@pytest.mark.parametrize(
    ("frozen_at", "total"),
    [
        *(("checkpoint-6/restpoint.json", total) for total in (5, 6, 10)),
        *(("checkpoint-6/restpoint.unfinished.json", total) for total in (6, 10)),
        ("metrics.jsonl", 10),
    ],
)
def test_an_old_owner_that_wakes_neither_outranks_nor_harms_the_new_one(minio, frozen_at, total):
    run = minio.url()
    ours, theirs = processes.context.Pipe()
    old = processes.start(jobs.train_and_freeze, minio.environment, run, frozen_at, theirs)
    try:
        assert ours.poll(processes.TIMEOUT)
        _, first = jobs.resume_and_train(run, total)
        assert first == 4
        theirs_now = {checkpoint.location for checkpoint in restpoint.checkpoints(run)}
        newest = restpoint.open(run).location
        os.kill(old.pid, signal.SIGCONT)
        assert processes.finish(old) == 0
    finally:
        old.kill()
    assert restpoint.open(run).location == newest
    assert all(cli("verify", location).code == 0 for location in theirs_now)
    assert logged_steps(run) == [*range(1, total + 1)]
    weights, first = jobs.resume_and_train(run, 12)
    assert first == total
    assert jobs.same(weights, jobs.unbroken(12))


@parts
def test_show_fetches_no_tensor_data(minio, proxy):
    run = minio.url()
    jobs.resume_and_train(run, 1, width=1000)
    proxy.requests.clear()
    assert cli("show", run, "--json").json["bytes"] > 4_000_000
    assert sum(request.answered for request in proxy.requests) < 200_000


@parts
def test_a_rank_fetches_only_its_own_chunks(minio, tmp_path):
    run = minio.url()
    with Proxy(minio.port) as first, Proxy(minio.port) as second:
        for total in (1, 2):
            ranks = [
                processes.start(jobs.sharded_rank, proxy.environment, tmp_path / str(total), rank, run, total)
                for rank, proxy in enumerate((first, second))
            ]
            assert [processes.finish(rank) for rank in ranks] == [0, 0]
    for proxy in (first, second):
        assert 32 << 20 <= sum(request.answered for request in proxy.requests) < 34 << 20


@parts
def test_a_state_larger_than_the_snapshot_streams_to_the_bucket(minio, said):
    run = minio.url()
    weights, _ = jobs.resume_and_train(run, 1, width=2500, snapshot_memory=16 << 20)
    assert "streams through" in said()
    assert cli("verify", run).code == 0
    assert jobs.same(dict(restpoint.open(run).weights()), weights)


@parts
def test_long_metrics_gather_in_segments_and_end_as_one_file(minio):
    run, segments = minio.url(), []

    def log_much(running, step):
        running.wait()
        segments.extend(name for name in store_at(run).list(".restpoint").files if name.startswith("metrics-"))
        running.log({f"metric-{number}": 0.5 for number in range(8000)})

    jobs.resume_and_train(run, 6, every=1, each=log_much)
    assert segments
    assert logged_steps(run) == [*range(1, 7)]
    assert not any("metrics-" in key for key in store_at(run).walk(".restpoint"))
