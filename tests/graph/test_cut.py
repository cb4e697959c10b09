import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.lib.convert.reference import cut_model
from stages.lib.declare.errors import UserError
from stages.lib.declare.target import Cut
from stages.lib.graph.interface import probe_feeds
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import Chain
from tests.support.models import classifier, parse, prepared


def assert_recomposes(source, result, parts):
    """Against the source itself, on an input that the product's own proof has not seen."""
    feeds = probe_feeds(result.interface, 99)
    for part in (parts.head, parts.body, parts.tail):
        onnx.checker.check_model(ir.to_proto(part), full_check=True)
    actual = parts.chain().run(Session(parts.body), feeds)
    for name, expected in Session(ir.from_proto(source)).run(feeds).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-5)


def cut(source, **ends):
    result = prepared(source)
    parts = cut_model(result, Cut(**ends))
    assert_recomposes(source, result, parts)
    return parts


@pytest.mark.parametrize(("inputs", "outputs"), [(["b"], ["d"]), (["conv2"], ["relu2"])], ids=["tensors", "nodes"])
def test_both_ends_are_named_by_tensor_or_by_node(inputs, outputs):
    parts = cut(classifier(), inputs=inputs, outputs=outputs)
    assert parts.describe() == {"inputs": ["b"], "outputs": ["d"], "head_nodes": 2, "tail_nodes": 3}
    assert [node.name for node in parts.body.graph] == ["conv2", "relu2"]
    assert set(parts.body.graph.initializers) == {"w2", "b2"}


def test_a_shared_weight_goes_to_every_part_that_reads_it():
    text = "g (float[1, 4] x) => (float[1, 4] y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) }"
    parts = cut(parse(text, w=(4, 4)), inputs=["a"], outputs=["b"])
    assert [list(part.graph.initializers) for part in (parts.head, parts.body, parts.tail)] == [["w"]] * 3


BRANCHING = """g (float[1, 4] x) => (float[1, 4] y) {
    r = Relu(x)  total = ReduceSum <keepdims = 0> (r)  two = Constant <value_float = 2.0> ()  big = Greater(total, two)
    [choose] chosen = If(big) <then_branch = t () => (float[1, 4] p) { [inner] p = MatMul(r, w) },
                               else_branch = e () => (float[1, 4] q) { q = local.Outer(r) }>
    steps = Constant <value_int = 3> ()
    [repeat] looped = Loop(steps, "", chosen) <body = b (int64 i, bool go, float[1, 4] v) => (bool on, float[1, 4] u) {
        on = Identity(go)  u = Add(v, x)
    }>
    [call] called = local.Outer(looped)
    y = Neg(called)
}
<domain: "local", opset_import: ["": 17, "local": 1]> Outer (a) => (c) { b = local.Inner(a)  c = Abs(b) }
<domain: "local", opset_import: ["": 17]> Inner (a) => (b) { b = Sin(a) }"""


@pytest.mark.parametrize(
    ("ends", "outputs"),
    [
        ({"outputs": ["r", "big"]}, ["r", "big"]),
        ({"inputs": ["r"], "outputs": ["choose"]}, ["chosen"]),
        ({"outputs": ["repeat"]}, ["looped"]),
        ({"inputs": ["call"], "outputs": ["call"]}, ["called"]),
    ],
)
def test_if_loop_and_nested_functions_survive_on_either_side(ends, outputs):
    assert cut(parse(BRANCHING, w=(4, 4)), **ends).outputs == outputs


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ({"outputs": ["chosn"]}, "no tensor or node named 'chosn'. Did you mean 'chosen'"),
        ({"outputs": ["inner"]}, "inside the If node 'choose'"),
        ({"outputs": ["p"]}, "inside the If node 'choose'"),
        ({"outputs": ["w"]}, "'w' is a constant"),
        ({"outputs": ["x"]}, "an input of the model"),
        ({"outputs": ["big"]}, "the tail also needs 'r'. Add them to `cut.outputs`"),
        ({"inputs": ["big"]}, "the body also needs 'x', 'r'. Add them to `cut.inputs`"),
        ({"inputs": ["looped"], "outputs": ["r"]}, "do not need 'looped'"),
    ],
)
def test_a_wrong_cut_says_what_is_wrong(ends, expected):
    with pytest.raises(UserError, match=expected):
        cut_model(prepared(parse(BRANCHING, w=(4, 4))), Cut(**ends))


@st.composite
def graphs_and_cuts(draw):
    names, lines = ["x"], []
    for index in range(draw(st.integers(2, 8))):
        a, b = draw(st.sampled_from(names[-3:])), draw(st.sampled_from(names))
        branch = f"t () => (float[1, 4] p{index}) {{ p{index} = Neg({a}) }}"
        other = f"e () => (float[1, 4] q{index}) {{ q{index} = Tanh({b}) }}"
        forms = [f"Tanh({a})", f"Add({a}, {b})", f"Mul({a}, {b})", f"MatMul({a}, w)"]
        lines.append(
            f"t{index} = {draw(st.sampled_from([*forms, f'If(c) <then_branch = {branch}, else_branch = {other}>']))}"
        )
        names.append(f"t{index}")
    results = sorted({names[-1], draw(st.sampled_from(names[1:]))})
    text = f"""g (float[1, 4] x, bool c) => ({", ".join(f"float[1, 4] {name}" for name in results)}) {{
        {"  ".join(lines)} }}"""
    ends = st.none() | st.just("auto") | st.lists(st.sampled_from(names[1:]), min_size=1, max_size=3)
    return parse(text, w=(4, 4)), {"inputs": draw(ends), "outputs": draw(ends)}


@settings(max_examples=60)
@given(graphs_and_cuts())
def test_any_cut_of_a_random_graph_recomposes_or_is_refused_for_its_shape(case):
    source, ends = case
    result = prepared(source, inputs={"c": True})
    try:
        parts = cut_model(result, Cut(**ends))
    except UserError as error:
        assert str(error).startswith("`cut")
        assert isinstance(ends["inputs"], list) or isinstance(ends["outputs"], list)
    else:
        assert_recomposes(source, result, parts)


def test_the_stage_ships_three_parts_from_a_model_with_external_data(project):
    project.add_model("data/net.onnx", classifier(), save_as_external_data=True, location="net.bin", size_threshold=0)
    target = {"model": "net", "cut": {"inputs": ["b"], "outputs": ["d"]}}
    project.write_params({"models": {"net": {"onnx": "data/net.onnx"}}, "cut": {"body": target}})
    project.build()

    folder, feeds = project.root / "artifacts/body", {"image": np.ones((1, 3, 16, 16), "f4")}
    actual = Chain.load(folder).run(Session(folder / "model.onnx"), feeds)["logits"]
    np.testing.assert_allclose(actual, Session(ir.from_proto(classifier())).run(feeds)["logits"], atol=1e-5)
    assert project.metrics("body")["size_bytes"] == (folder / "model.onnx").stat().st_size
    provenance = project.read_json("artifacts/body/provenance.json")
    assert list(provenance["files"]) == ["head.onnx", "model.onnx", "tail.onnx"]
    assert [entry["path"] for entry in provenance["source"]["external"]] == ["data/net.bin"]
    assert provenance["toolchains"]["onnx"]["packages"]["onnx"] == onnx.__version__
