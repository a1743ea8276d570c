import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distir import DistirError, Layout, Mesh
from distir.formats.proto import decode, encode, encode_text
from distir.layout.dist_attrs import OperatorDistAttr, TensorDistAttr
from distir.planning.cluster import Device, DeviceCapability, DeviceMesh, Link, LinkCapability, Mapper

GRID = Mesh([[0, 1, 2], [3, 4, 5]], ("dp", "mp"))
LINE = Mesh([1, 0], ["x"])
LINE_BYTES = "0a09 0802 1001 1000 1a0178"
ROWS = TensorDistAttr(GRID, ((0,), ()), -1, (True, False), 3)
MATMUL = OperatorDistAttr(
    GRID,
    {"x": ROWS, "w": TensorDistAttr(GRID, ((), (1,)))},
    {"out": TensorDistAttr(GRID, ((0,), (1,)))},
    "mm",
    2,
)
DEVICE = Device(7, 1, 2, "GPU", DeviceCapability(1e12, 5e11, 16e9, 1.5))
LINK = Link(7, 3, "NVL", LinkCapability(235 * 10**9, 3400))
HARDWARE = DeviceMesh("gpus", Mesh([[7], [3]], ("host", "slot")), (DEVICE,), (LINK,))
MAPPER = Mapper((HARDWARE,), {0: ("gpus", (3,)), 4: ("gpus", (7, 3))})
SAMPLES = [GRID, ROWS, MATMUL, DEVICE.capability, DEVICE, LINK.capability, LINK, HARDWARE, MAPPER]
SAMPLES += [TensorDistAttr(), TensorDistAttr(None, ((), ())), OperatorDistAttr()]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("write", [encode, encode_text])
@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_every_message_round_trips(value, write, flat):
    again = decode(type(value), write(value, flat=flat))
    assert again == value
    assert encode(again) == encode(value)  # equality ignores axis names


def test_both_encodings_of_dims_mapping():
    attr = TensorDistAttr(LINE, ((0,), ()))
    assert encode(attr) == bytes.fromhex(f"{LINE_BYTES} 12020800 1200 1800 2800")
    assert encode(attr, flat=True) == bytes.fromhex(f"{LINE_BYTES} 1000 10ffffffffffffffffff01 1800")


def test_defaults_are_written_as_paddle_writes_them():
    assert encode(TensorDistAttr()) == bytes.fromhex("0a00 1800 2800")
    assert encode(OperatorDistAttr()) == b"\x1a\x00\x22\x07default\x28\x00\x30\x00"
    assert decode(Mesh, encode(Mesh([[0, 1]]))).names == ("d0", "d1")


def test_what_the_schema_cannot_hold_is_refused():
    with pytest.raises(DistirError, match=r"\[S\[0\], P\] is partial"):
        TensorDistAttr.of(Layout(GRID, ((0,),), ((1, "sum"),)), (4,))
    with pytest.raises(DistirError, match="two mesh axes on one dimension"):
        encode(TensorDistAttr(GRID, ((1, 0),)), flat=True)
    with pytest.raises(DistirError, match="cannot hold"):
        encode(TensorDistAttr(chunk_id=2**63))


MESH_TEXT = 'process_mesh { shape: 2 process_ids: [0, 1] dim_names: "x" }'
PAIR_TEXT = 'name: "m" shape: 2 device_ids: [0, 1]'


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        (Mesh, "shape: 3 process_ids: [0, 1]", "needs 3 process ids"),
        (Mesh, "shape: 2 process_ids: [1, 1]", "appears twice"),
        (Mesh, 'shape: [1, 1] process_ids: 0 dim_names: ["a", "a"]', "distinct names"),
        (Mesh, "shape: 1\nranks: 0", r"in.pb:2:1: .*no field named \"ranks\""),
        (Mesh, bytes.fromhex("0801 1000 1a01ff"), "UTF-8|corrupt"),
        (Mesh, bytes.fromhex("0801 1000 2001"), "field 4 does not belong"),
        (TensorDistAttr, f"{MESH_TEXT} dims_mapping: [0, 0]", "used twice"),
        (TensorDistAttr, f"{MESH_TEXT} dims_mapping: [-2]", "not all on a mesh"),
        (TensorDistAttr, f"{MESH_TEXT} dims_mapping {{ mesh_dims: 1 }}", "not all on a mesh"),
        (TensorDistAttr, f"{MESH_TEXT} dims_mapping: [0] batch_dim: 1", "batch_dim 1"),
        (TensorDistAttr, f"{MESH_TEXT} dims_mapping: [0] dynamic_dims: [true, true]", "dynamic_dims"),
        (TensorDistAttr, "dims_mapping: [0]", "no mesh"),
        (TensorDistAttr, bytes.fromhex(f"{LINE_BYTES} 1000 1200"), "mixes"),
        (TensorDistAttr, encode(ROWS)[:9], "corrupt or cut short"),
        (OperatorDistAttr, 'input_dist_attrs { name: "x" } input_dist_attrs { name: "x" }', "appears twice"),
        (DeviceCapability, "memory_size_in_bytes: nan", "must be finite"),
        (DeviceMesh, f"{PAIR_TEXT} devices {{ global_id: 2 }}", "device 2 is not in"),
        (DeviceMesh, f"{PAIR_TEXT} links {{ source_id: 0 target_id: 2 }}", "leaves the device mesh"),
        (Mapper, 'process_id_to_device_ids { device_mesh_name: "m" device_ids: 0 }', "not a device mesh"),
        (
            Mapper,
            f"device_meshes {{ {PAIR_TEXT} }}"
            'process_id_to_device_ids { device_mesh_name: "m" device_ids: 2 }',
            "needs distinct devices",
        ),
    ],
)
def test_invariants_are_checked(kind, data, cause):
    with pytest.raises(DistirError, match=cause) as caught:
        decode(kind, data, "in.pb")
    assert str(caught.value).startswith("in.pb:")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from([ROWS, MATMUL, HARDWARE, MAPPER]), st.integers(0, 400), st.binary(max_size=3))
def test_damaged_bytes_give_an_error_or_a_valid_object(value, at, noise):
    data = encode(value)
    at %= len(data)
    try:
        decoded = decode(type(value), data[:at] + noise + data[at + 1 :])
    except DistirError:
        return
    assert decode(type(value), encode(decoded)) == decoded


def test_paddle_reads_and_rewrites_the_same_bytes():
    core = pytest.importorskip("paddle").base.core
    tensor, operator = core.TensorDistAttr(), core.OperatorDistAttr()
    tensor.parse_from_string(encode(ROWS))
    operator.parse_from_string(encode(MATMUL))
    assert (tensor.multi_dims_mapping, tensor.process_mesh.dim_names) == ([[0], []], ["dp", "mp"])
    assert tensor.serialize_to_string() == encode(ROWS)
    assert decode(OperatorDistAttr, operator.serialize_to_string()) == MATMUL
