import pytest

from fgr_accel import load_calibrated
from fgr_accel.deployment import Reference, check
from tests.deployment import world
from tests.helpers import ROOT


@pytest.mark.filterwarnings("error")
def test_version_1_of_the_reference_the_rules_and_the_digests_opens():
    model = load_calibrated(ROOT / "tests" / "formats" / "attachments-1", model=world.model())
    traffic = world.foggy(300, 2)[0]
    assert check(model, model.reference, [traffic]).kind == "images"
    assert (model.reference.images, model.reference.accuracy) == (400, pytest.approx(0.8450))
    assert model.accept.margin == pytest.approx(1.202599)
    assert int(model.sets(model(traffic)).sum()) == pytest.approx(330, abs=1)
    assert (model.digests.trained.tolist(), model.digests.calibrated.tolist()) == ([1, 2], [3])


def test_a_reference_of_version_1_vouches_for_nothing_also_after_it_is_saved_again(tmp_path):
    model = load_calibrated(ROOT / "tests" / "formats" / "attachments-1", model=world.model())
    model.reference.save(tmp_path / "again.safetensors")
    for reference in (model.reference, Reference.load(tmp_path / "again.safetensors")):
        verdict = check(model, reference, [world.draw(300, 2)])
        assert (verdict.status, verdict.threshold_holds, verdict.changed_share) == (0, False, None)
        assert (verdict.unfamiliar, "Renew it" in str(verdict)) == ([], True)
