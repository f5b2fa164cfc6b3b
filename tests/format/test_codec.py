"""Values and tensors of every type come back from a checkpoint as they were saved."""

from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import restpoint
from restpoint._format.dtypes import all_finite
from restpoint._format.tensors import Region
from restpoint._torch.tensors import TORCH_DTYPES, as_bits
from support.comparing import same

hashable = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**200), 2**200)
    | st.binary()
    | st.just("$")
    | st.text(st.characters(exclude_categories=()))
    | st.floats(allow_nan=False),
    lambda inner: st.tuples(inner, inner),
    max_leaves=3,
)
numpy_types = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
plain = st.recursive(
    hashable
    | st.floats()
    | st.complex_numbers()
    | st.fractions()
    | st.decimals()
    | st.datetimes()
    | st.timedeltas()
    | st.sets(hashable)
    | st.frozensets(hashable)
    | st.lists(st.integers(0, 5)).map(Counter)
    | arrays.arrays(numpy_types, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    | arrays.scalar_dtypes().flatmap(arrays.from_dtype),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(hashable, inner)
        | st.dictionaries(st.text(), inner).map(OrderedDict)
    ),
    max_leaves=8,
)


def round_trip(folder, value, start=None):
    state = {"value": start}
    restpoint.save(folder, {"value": value}).restore(state)
    return state["value"]


@settings(max_examples=120)
@given(plain)
def test_plain_data_comes_back_with_its_types(tmp_path_factory, value):
    assert same(round_trip(tmp_path_factory.mktemp("codec"), value), value)


def test_rarer_types_come_back(tmp_path):
    value = [
        deque([1, 2], maxlen=3),
        defaultdict(list, a=[1]),
        range(1, 9, 2),
        bytearray(b"x"),
        Path("a/b"),
        -(10**5000) // 7 > 0,
        torch.bfloat16,
        torch.device("cpu"),
        torch.Size([2, 3]),
        {torch.float16: 1},
        np.str_("é"),
        np.float32("nan"),
        torch.eye(3).to_sparse(),
        torch.nn.Parameter(torch.ones(2)),
        {1: torch.ones(1), "1": torch.zeros(1)},
        np.arange(12).reshape(3, 4).T,
        np.broadcast_to(np.ones(1), (3,)),
    ]
    assert same(round_trip(tmp_path / "a", value), value)
    assert round_trip(tmp_path / "b", 10**5000) == 10**5000


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "builtins.object"),
        (lambda: 0, "function"),
        (type("Names", (list,), {})(), "Names"),
        (np.array([object()]), "objects"),
        (defaultdict(lambda: 1), "factory"),
        (torch.nn.Linear(1, 1), "name of its own"),
        (torch.empty(2, device="meta"), "meta"),
        (looped(), "contains itself"),
    ],
)
def test_what_cannot_be_saved_fails_on_entering_and_names_itself(tmp_path, value, cause):
    with pytest.raises(TypeError, match=rf"state\['extra'\] cannot be saved at deep/0.*{cause}"):
        restpoint.Run(tmp_path / "run", {"extra": {"deep": [value]}}).__enter__()
    assert not (tmp_path / "run").exists()


def random_tensor(dtype, shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(0, 2 if dtype is torch.bool else 256, (size + 16,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype)[: size // dtype.itemsize].reshape(shape)


def holder(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", TORCH_DTYPES.values(), ids=str)
def test_every_dtype_comes_back_and_the_library_reads_it(tmp_path, dtype):
    shapes = {"matrix": (3, 4), "scalar": (), "empty": (0, 2)}
    saved = holder(**{name: random_tensor(dtype, shape) for name, shape in shapes.items()})
    fresh = holder(**{name: random_tensor(dtype, shape, seed=1) for name, shape in shapes.items()})
    checkpoint = restpoint.save(tmp_path / "c", {"model": saved})
    checkpoint.restore({"model": fresh})
    for name, tensor in saved.named_buffers():
        assert as_bits(getattr(fresh, name)).tobytes() == as_bits(tensor).tobytes()
        assert checkpoint.weights()[name].dtype == dtype
    with safetensors.safe_open(tmp_path / "c/model.safetensors", "pt") as file:
        read = file.get_tensor("matrix")
    assert as_bits(read).tobytes() == as_bits(saved.matrix).tobytes()


@settings(max_examples=25)
@given(st.data())
def test_any_view_comes_back_across_blocks(tmp_path_factory, data):
    dtype = data.draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.complex128]))
    shape = data.draw(st.sampled_from([(5, 3, 2), (1, 1, 1), (3, 700, 301), (2, 1, 1_100_000)]))
    order = data.draw(st.permutations([0, 1, 2]))
    cut = (slice(data.draw(st.integers(0, 1)), None, data.draw(st.integers(1, 2))), ..., slice(None, None, 2))
    view = random_tensor(dtype, shape).permute(order)[cut]
    fresh = torch.zeros(shape, dtype=dtype).permute(order)[cut]
    folder = tmp_path_factory.mktemp("views")
    checkpoint = restpoint.save(folder, {"model": holder(a=torch.ones(3, dtype=torch.uint8), t=view)})
    checkpoint.restore({"model": holder(a=torch.ones(3, dtype=torch.uint8), t=fresh)})
    assert same(fresh, view)
    assert as_bits(safetensors.torch.load_file(folder / "model.safetensors")["t"]).tobytes() == as_bits(view).tobytes()
    offsets = tuple(data.draw(st.integers(0, size // 2)) for size in view.shape)
    box = Region(offsets, tuple(size - first for size, first in zip(view.shape, offsets, strict=True)))
    stored = checkpoint._reader.weight_set().tensors["t"]
    assert stored.read_bits(box).tobytes() == as_bits(view[box.slices]).tobytes()


def test_lazy_views_are_saved_by_value(tmp_path):
    number = torch.tensor([1 + 2j, 3 - 4j])
    value = [number, number.conj(), number.conj().imag, torch.ones(1).expand(3)]
    assert same(round_trip(tmp_path / "c", value), value)


@pytest.mark.parametrize("dtype", [d for d in TORCH_DTYPES if d.kind == "float" and d.size <= 2], ids=lambda d: d.code)
def test_the_quick_test_for_finite_values_agrees_with_torch(dtype):
    patterns = np.arange(256**dtype.size, dtype=dtype.bits)
    values = torch.from_numpy(patterns).view(TORCH_DTYPES[dtype]).double()
    finite, nan = values.isfinite().numpy(), values.isnan().numpy()
    assert all_finite(patterns[finite], dtype)
    assert all_finite(patterns[~nan], dtype, allow_infinity=True)
    assert not any(all_finite(one, dtype) for one in patterns[~finite].reshape(-1, 1))
    assert not any(all_finite(one, dtype, allow_infinity=True) for one in patterns[nan].reshape(-1, 1))


def test_a_restore_fills_containers_and_tensors_in_place(tmp_path):
    tensor, inner = torch.zeros(2), [9, 9, 9]
    live = {"stale": 1, "tensor": tensor, "inner": inner}
    assert round_trip(tmp_path / "c", {"tensor": torch.ones(2), "inner": [1]}, live) is live
    assert live == {"tensor": tensor, "inner": [1]}
    assert live["inner"] is inner
    assert tensor.tolist() == [1, 1]


def test_values_that_start_as_one_object_and_part_ways_come_back_apart(tmp_path):
    tensor, items = torch.zeros(2), []
    saved = {"a": torch.ones(2), "b": torch.full((2,), 2.0), "c": [1], "d": [2]}
    assert same(round_trip(tmp_path / "c", saved, {"a": tensor, "b": tensor, "c": items, "d": items}), saved)
