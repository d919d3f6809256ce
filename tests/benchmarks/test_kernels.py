"""The counting in benchmarks/kernels, on a program small enough to count by eye."""

from benchmarks.kernels import presets
from benchmarks.kernels.counting import Program
from tests.manual import ROOT

PROGRAM = """HloModule step

%copying (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  ROOT %c = f32[4]{0} copy(%p)
}

%idle (a: f32[4]) -> f32[4] {
  %a = f32[4]{0} parameter(0)
  ROOT %wrapped_copy = f32[4]{0} fusion(%a), kind=kLoop, calls=%copying
}

%busy (b: f32[4]) -> f32[4] {
  %b = f32[4]{0} parameter(0)
  %product = (f32[4]{0}, u8[0]{0}) custom-call(%b, %b), metadata={op_name="jit(f)/dot_general"}
  %result = f32[4]{0} get-tuple-element(%product), index=0
  %begun = f32[4]{0} all-reduce-start(%result), to_apply=%sum
  %ended = f32[4]{0} all-reduce-done(%begun)
  ROOT %power = f32[4]{0} exp2(%ended)
}

%body (t: (pred[], f32[4])) -> f32[4] {
  %t = (pred[], f32[4]{0}) parameter(0)
  %x = f32[4]{0} negate(%t)
  ROOT %either = f32[4]{0} conditional(%t, %x, %x), true_computation=%busy, false_computation=%idle
}

ENTRY %main (w: f32[4]) -> f32[4] {
  %w = f32[4]{0} parameter(0)
  %before = f32[4]{0} copy(%w)
  ROOT %loop = f32[4]{0} while(%before), condition=%going, body=%body
}
"""


def test_each_way_through_the_loop_is_counted():
    assert Program(PROGRAM).ways(inside_loop=True) == [
        {"kernels": 3, "conditionals": 1, "products": 1, "exchanges": 1},
        {"kernels": 2, "conditionals": 1, "copies": 1},
    ]


def test_whole_program_includes_what_precedes_the_loop():
    assert [way["copies"] for way in Program(PROGRAM).ways()] == [1, 2]


def test_precision_of_each_kind_of_product_is_read():
    text = """ENTRY %main (w: f32[4]) -> f32[4] {
  %a = f32[4] custom-call(%w), operand_precision={high,high}, custom_call_target="__cudnn$conv"
  %b = f32[4] custom-call(%a), custom_call_target="__cublas$gemm", {"operand_precision":["HIGHEST"]}
  ROOT %c = f32[4] dot(%b, %b), lhs_contracting_dims={0}
}"""
    expected = {("convolution", "high"), ("product", "highest"), ("product", "default")}
    assert Program(text).precisions() == expected


def test_the_page_shows_the_saved_memory_of_every_preset():
    rows = presets.read(ROOT / "benchmarks/kernels/results")
    table = presets.cards_needed(rows)
    assert len(table.splitlines()) == 2 + len(presets.alike_presets())
    assert table in (ROOT / "docs/measurements/cards.md").read_text("utf-8")
    assert [row for row in rows if row.error] == []
