"""torchvision's ResNets and ViTs, with their default weights."""

import torchvision

from recipes.encoder.backbones import Architecture
from recipes.encoder.classifier import Classifier
from recipes.encoder.pretrained.opening import fetching
from recipes.encoder.pretrained.transforms import checked_preprocessing, torchvisions_weights
from recipes.encoder.stock import remove_classifier
from recipes.encoder.stored import StoredEncoder


def from_torchvision(model_name: str, name: str) -> StoredEncoder:
    with fetching(name):
        model = torchvision.models.get_model(model_name, weights="DEFAULT")
        size, crop, inputs = checked_preprocessing(
            Architecture("torchvision", model_name), model, name
        )
        head = remove_classifier(model)
        classes = torchvisions_weights(model_name).meta["categories"]
        classifier = Classifier(list(classes), head.weight.detach(), head.bias.detach())
    architecture = Architecture.from_settings(f"torchvision/{model_name}", size, False, None, None)
    return StoredEncoder(name, architecture, size, crop, model.state_dict(), inputs, classifier)
