"""Each method's whole step in float64 NumPy, from its paper: networks, loss and running state.

The weights are plain arrays under the names that a checkpoint gives them.
"""

import math

import numpy as np

from tests.reference import losses

erf = np.vectorize(math.erf)


class Networks:
    """Layers over `weights`. In training, BatchNorm moves its statistics in `state`."""

    def __init__(self, weights, state):
        self.weights, self.state = weights | state, state

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def batch_norm(self, x, name, eps=1e-5, training=True):
        keys = f"{name}.running_mean", f"{name}.running_var"
        mean, variance = (x.mean(0), x.var(0)) if training else (self.state[key] for key in keys)
        for key, value in zip(keys, (x.mean(0), x.var(0, ddof=1)), strict=True):
            self.state[key] = 0.9 * self.state[key] + 0.1 * value if training else self.state[key]
        return self.affine((x - mean) / np.sqrt(variance + eps), name)

    def layer_norm(self, x, name, eps):
        centred = x - x.mean(-1, keepdims=True)
        return self.affine(centred / np.sqrt(x.var(-1, keepdims=True) + eps), name)

    def affine(self, x, name):
        return x * self.weights.get(f"{name}.weight", 1) + self.weights.get(f"{name}.bias", 0)

    def backbone(self, images, name="backbone", training=True):
        """tests.backbones.Quadrants."""
        half = images.shape[-1] // 2
        means = images.reshape(-1, 3, 2, half, 2, half).mean(axis=(3, 5)).reshape(-1, 12)
        return np.tanh(
            self.batch_norm(self.linear(means, f"{name}.2"), f"{name}.3", 1e-5, training)
        )

    def mlp(self, x, name, layers, last_norm=False):
        for n in range(0, 3 * layers - 3, 3):
            x = np.maximum(self.batch_norm(self.linear(x, f"{name}.{n}"), f"{name}.{n + 1}"), 0)
        x = self.linear(x, f"{name}.{3 * layers - 3}")
        return self.batch_norm(x, f"{name}.{3 * layers - 2}") if last_norm else x

    def probe(self, features):
        return self.linear(self.batch_norm(features, "classifier.0", 1e-6), "classifier.1")

    def dino_head(self, x, name):
        for n in (0, 3):
            x = gelu(self.linear(x, f"{name}.mlp.{n}"))
        return unit(self.linear(x, f"{name}.mlp.6")) @ unit(self.weights[f"{name}.prototypes"]).T

    def block(self, x, name, heads, eps):
        qkv = self.linear(self.layer_norm(x, f"{name}.norm1", eps), f"{name}.attn.qkv")
        q, k, v = qkv.reshape(*x.shape[:2], 3, heads, -1).transpose(2, 0, 3, 1, 4)
        scores = np.exp(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape)
        x = x + self.linear(mixed, f"{name}.attn.proj")
        hidden = gelu(self.linear(self.layer_norm(x, f"{name}.norm2", eps), f"{name}.mlp.fc1"))
        return x + self.linear(hidden, f"{name}.mlp.fc2")

    def vit(self, patches, shown):
        """One block and two heads, on each image's class token and `shown` patches."""
        w = {key.removeprefix("backbone."): value for key, value in self.weights.items()}
        projection = w["patch_embed.proj.weight"].reshape(len(w["patch_embed.proj.bias"]), -1)
        tokens = patches @ projection.T + w["patch_embed.proj.bias"] + w["pos_embed"][0, 1:]
        first = w["cls_token"][0] + w["pos_embed"][0, :1]
        x = np.stack([[*first, *row[kept]] for row, kept in zip(tokens, shown, strict=True)])
        return self.layer_norm(self.block(x, "backbone.blocks.0", 2, 1e-6), "backbone.norm", 1e-6)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


# Each takes the networks, a recorded step and the method's settings. It returns the loss, and the
# features that a probe would see.


def simclr(net, step, *, temperature, **_):
    features = [net.backbone(view) for view in step.views]
    embeddings = np.stack([net.mlp(rows, "projector", 2) for rows in features])
    return losses.multi_crop_nt_xent(embeddings, temperature), features[0]


def lejepa(net, step, *, sigreg_weight, **_):
    """Two whole views, and two local crops."""
    features = [net.backbone(view) for view in step.views]
    embeddings = np.stack([net.mlp(rows, "projector", 3) for rows in features])
    whole = [True, True, False, False]
    return losses.lejepa(embeddings, whole, step.directions, sigreg_weight), features[0]


def barlow(net, step, *, off_diagonal_weight, loss_scale, **_):
    features = [net.backbone(view) for view in step.views]
    first, second = (net.mlp(rows, "projector", 3) for rows in features)
    return loss_scale * losses.barlow(first, second, off_diagonal_weight), features[0]


def vicreg(net, step, *, weights, **_):
    features = [net.backbone(view) for view in step.views]
    first, second = (net.mlp(rows, "projector", 3) for rows in features)
    return losses.vicreg(first, second, weights), features[0]


def byol(net, step, **_):
    features = [net.backbone(view) for view in step.views]
    p1, p2 = (net.mlp(net.mlp(rows, "projector", 2), "predictor", 2) for rows in features)
    z1, z2 = (net.mlp(net.backbone(view, "teacher.0"), "teacher.1", 2) for view in step.views)
    return losses.byol(p1, z2) + losses.byol(p2, z1), features[0]


def mocov3(net, step, *, temperature, projector_layers, **_):
    features = [net.backbone(view) for view in step.views]
    projected = (net.mlp(rows, "projector", projector_layers, True) for rows in features)
    q1, q2 = (net.mlp(rows, "predictor", 2) for rows in projected)
    taught = (net.backbone(view, "teacher.0") for view in step.views)
    k1, k2 = (net.mlp(rows, "teacher.1", projector_layers, True) for rows in taught)
    return losses.moco(q1, k2, temperature) + losses.moco(q2, k1, temperature), features[0]


def dino(net, step, *, temperature, teacher_temperature, centre_momentum, **settings):
    features = [net.backbone(view) for view in step.views]
    student = np.stack([net.dino_head(rows, "projector") for rows in features])
    taught = (net.backbone(view, "teacher.0") for view in step.views[:2])
    teacher = np.stack([net.dino_head(rows, "teacher.1") for rows in taught])
    warmup = settings["temperature_warmup_epochs"] * step.per_epoch
    sharpness = np.interp(step.number + 1, [0, warmup], teacher_temperature)
    centre = net.state["running_centre"]
    net.state["running_centre"] = centre_momentum * centre
    net.state["running_centre"] += (1 - centre_momentum) * teacher.mean(axis=(0, 1))
    return losses.dino(student, teacher, centre, temperature, sharpness), features[0]


def mae(net, step, *, mask_ratio, patch_size, decoder_heads, normalise_pixels, **_):
    (images,) = step.views
    corners = range(0, images.shape[-1], patch_size)
    cut = [images[..., y : y + patch_size, x : x + patch_size] for y in corners for x in corners]
    patches = np.stack(cut, axis=1).reshape(len(images), len(cut), -1)
    shown = step.order[:, : round(len(cut) * (1 - mask_ratio))]
    encoded = net.linear(net.vit(patches, shown), "to_decoder")

    # As in the paper, every token goes back to its patch's place.
    tokens = np.tile(net.weights["mask_token"], (len(images), len(cut), 1))
    hidden = np.ones(patches.shape[:2], bool)
    for image, kept in enumerate(shown):
        tokens[image, kept], hidden[image, kept] = encoded[image, 1:], False
    tokens = np.concatenate([encoded[:, :1], tokens + net.weights["decoder_positions"]], axis=1)
    decoded = net.layer_norm(net.block(tokens, "decoder.0", decoder_heads, 1e-6), "decoder.1", 1e-5)
    painted = net.linear(decoded[:, 1:], "to_pixels")
    loss = losses.mae(painted[hidden][None], patches[hidden][None], normalise_pixels)
    return loss, net.vit(patches, [range(len(cut))] * len(images))[:, 0]


def supervised(net, step, *, label_smoothing, **_):
    logits = net.linear(net.backbone(step.views[0]), "classifier")
    every_class = [np.full_like(step.labels, label) for label in range(logits.shape[1])]
    uniform = np.mean([losses.cross_entropy(logits, labels) for labels in every_class])
    plain = losses.cross_entropy(logits, step.labels)
    return (1 - label_smoothing) * plain + label_smoothing * uniform, None


def linear_evaluation(net, step, **_):
    logits = net.probe(net.backbone(step.views[0], training=False))
    return losses.cross_entropy(logits, step.labels), None


def move_teacher(state, student, step, total_steps, momentum):
    start, end = momentum
    kept = end - (end - start) * (math.cos(math.pi * step / total_steps) + 1) / 2
    for name, weight in student.items():
        for ours, theirs in (("backbone.", "teacher.0."), ("projector.", "teacher.1.")):
            if name.startswith(ours):
                key = name.replace(ours, theirs, 1)
                state[key] = kept * state[key] + (1 - kept) * weight


def sincos(side, width):
    """For each patch: sines of its row and of its column, then the cosines."""
    rates = 10_000.0 ** -(np.arange(width // 4) / (width // 4))
    angles = np.array([[*(y * rates), *(x * rates)] for y, x in np.ndindex(side, side)])
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
