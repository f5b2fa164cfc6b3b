"""A run across two network namespaces, whose host names resolve to nothing."""

import os
import pickle
import sys

import pytest

import restpoint
from support import parts, processes
from support.scripts import hosts


@pytest.mark.parts
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's namespaces")
def test_ranks_on_two_hosts_resume_exactly_and_hear_of_an_error(tmp_path):
    assert processes.run(hosts.launch, tmp_path, parts.require("ip")) == 0
    if (tmp_path / "forbidden").exists():
        pytest.skip(f"this machine makes no network namespaces: {(tmp_path / 'forbidden').read_text().strip()}")
    results = [pickle.loads((tmp_path / f"result-{rank}").read_bytes()) for rank in range(2)]
    names, networks = zip(*(result["host"] for result in results), strict=True)
    assert names == ("node-0.invalid", "node-1.invalid")
    assert len({*networks, os.readlink("/proc/self/ns/net")}) == 3
    for result in results:
        assert result["neighbours"] == 1
        assert result["resumed"]["engine"] == ("FSDPStack", "AdamW", 2, 4, 2)
        assert (result["resumed"]["start"], result["resumed"]["end"]) == (2, result["unbroken"]["end"])
    assert [result["failure"] for result in results] == ["On rank 1: broken on purpose", "broken on purpose"]
    restpoint.open(tmp_path / "resumed").verify()
