"""A model's licence and gate are told before it is downloaded."""

import pytest
from support.runs import ours
from support.single_files import exported

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.models.registry import FAMILIES

DEV = "black-forest-labs/FLUX.1-dev"
TERMS = f"{DEV} is under the FLUX.1 [dev] Non-Commercial License. It does not allow commercial use"


def test_it_is_told_before_the_first_file_and_before_the_weights_and_then_no_more(models, hub):
    hub.models[DEV] = models("flux1-dev")

    def told(call):
        """What had been downloaded at each telling."""
        before = []
        call(lambda event: TERMS in getattr(event, "message", "") and before.append(list(hub.downloaded)))
        return before

    assert told(lambda listener: latentsmith.inspect("flux1-dev", on_event=listener)) == [[]]
    [downloaded] = told(lambda listener: ours(DEV, steps=1, on_event=listener))
    assert not any(file.endswith(".safetensors") for file in downloaded)
    assert told(lambda listener: ours("flux1-dev", steps=1, on_event=listener)) == []


def test_whoever_has_not_passed_the_gate_learns_what_they_would_accept(models, hub, capsys):
    hub.models[DEV], hub.gated = models("flux1-dev"), {DEV}
    with pytest.raises(LatentsmithError, match="is gated"):
        ours("flux1-dev")
    assert TERMS in " ".join(capsys.readouterr().err.split())


def test_it_is_told_once_for_all_the_parts_that_a_file_lacks(models, hub, tmp_path, capsys):
    hub.models[DEV] = models("flux1-dev")
    ours(exported(models("flux1-dev"), tmp_path / "a.safetensors"), steps=1)
    assert " ".join(capsys.readouterr().err.split()).count(TERMS) == 1


@pytest.mark.parametrize("family", [each for each in FAMILIES if each.denoiser_folder == "transformer"])
def test_every_alias_of_a_transformer_has_one(family):
    assert family.licences.keys() == family.aliases.keys()
