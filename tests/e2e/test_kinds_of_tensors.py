"""`put`, `shared_model` and `adopt` keep everything about every kind of tensor."""

import random

import pytest

import memlease as ml

pytestmark = pytest.mark.pytorch

WITH_GAPS = "strided", "negative"  # Each is made contiguous, unless it is a view of another.


def through_put(build, count):
    from harness.kinds_of_tensors import tensors_of

    ml.put("name", tensors_of(build(), count), replace=True)
    return ml.get("name")


def through_shared_model(build, count, skeleton=None):
    from harness.kinds_of_tensors import tensors_of

    return tensors_of(
        ml.torch.shared_model("name", build, skeleton, version=random.random()), count
    )


def through_a_skeleton(build, count):
    return through_shared_model(build, count, build)


def through_adopt(build, count):
    from harness.kinds_of_tensors import is_dense, tensors_of

    model = build()
    before = tensors_of(model, count)
    region = ml.torch.adopt(model, "name")
    region.sleep()
    region.wake()
    after = tensors_of(model, count)
    assert all(a is b for a, b in zip(before, after, strict=True))
    for tensor in filter(is_dense, after):
        assert not tensor.numel() or region._heap.segment_at(tensor.data_ptr())
    return after


@pytest.mark.parametrize(
    "through", [through_put, through_shared_model, through_a_skeleton, through_adopt]
)
def test_every_kind_alone_and_seeded_mixtures(box, through):
    def check():
        from harness.kinds_of_tensors import KINDS, facts, model_of, relations, tensors_of

        known, chance = [*KINDS, "any dtype"], random.Random(0)
        cases = [[kind] for kind in known] + [["any dtype"] * 8] * 25
        cases += [chance.choices(known, k=6) for _ in range(60)]
        for seed, kinds in enumerate(cases):

            def build(seed=seed, kinds=kinds):
                return model_of(kinds, random.Random(seed))

            try:
                got, want = through(build, len(kinds)), tensors_of(build(), len(kinds))
                for kind, ours, theirs in zip(kinds, got, want, strict=True):
                    strides = through is through_adopt or kind not in WITH_GAPS
                    assert facts(ours, strides) == facts(theirs, strides), kind
                whole = [index for index, kind in enumerate(kinds) if kind not in WITH_GAPS]
                assert relations([got[i] for i in whole]) == relations([want[i] for i in whole])
            except Exception as error:
                error.add_note(f"seed {seed}: {kinds}")
                raise

    box.worker()(check)
