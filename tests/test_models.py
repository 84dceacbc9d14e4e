import pytest
import timm
import torch

from helpers import write
from nslabels.store import Store
from nslabels.vision import models
from nslabels.vision.preprocessing import Preprocessing


def save(classifier, folder="saved"):
    for name, data in models.model_files(classifier).items():
        write(f"{folder}/{name}", data)
    return folder


@pytest.mark.parametrize("pool_later", [False, True])
def test_plain_timm_rebuilds_a_saved_network_with_its_arguments(pool_later):
    arguments = {"img_size": (32, 48), "depth": 2} | ({} if pool_later else {"global_pool": "avg"})
    network = models.create(models.resolve(Store(), "vit_tiny_patch16_224"), **arguments).eval()
    network.reset_classifier(2, "avg")
    preprocessing = Preprocessing.of(network)
    folder = save(models.Classifier(name="vit", network=network, classes=["a", "b"], preprocessing=preprocessing))
    again = save(models.load(Store(), folder), "again")

    pixels = torch.randn(2, 3, 32, 48)
    for each in (folder, again):
        assert torch.equal(timm.create_model(f"local-dir:{each}", pretrained=True).eval()(pixels), network(pixels))
