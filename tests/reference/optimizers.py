"""The update rules in float64 NumPy, one tensor at a time, straight from the equations."""

import numpy as np


def norm(x):
    return np.sqrt(np.sum(np.square(x)))


def decay_and_adapt(w, weight_decay, exclude):
    return (0.0, False) if exclude and w.ndim <= 1 else (weight_decay, True)


def larc(w, g, lr, decay, eta, clip, eps):
    if norm(w) == 0 or norm(g) == 0:
        return 1.0, g
    q = eta * norm(w) / (norm(g) + decay * norm(w) + eps)
    if clip:
        q = min(q / lr, 1.0) if lr else 1.0
    return q, g + decay * w


def lars(
    w, g, state, lr, weight_decay=0.0, momentum=0.9, trust_coefficient=0.001, variant="moco",
    nesterov=False, clip=False, eps=1e-8, exclude_bias_n_norm=True,
):  # fmt: skip
    decay, adapt = decay_and_adapt(w, weight_decay, exclude_bias_n_norm)
    m, d = state.get("m", 0.0), g + decay * w

    def ratio(x):
        return trust_coefficient * norm(w) / norm(x) if adapt and norm(w) and norm(x) else 1.0

    if variant == "simclr_popular":
        m = momentum * m + d
        u = d + momentum * m if nesterov else m
        q = ratio(u)
        step = lr * q * u
    elif variant == "simclr":
        q = ratio(d)
        m = momentum * m + lr * q * d
        step = lr * q * d + momentum * m if nesterov else m
    else:
        q = ratio(d)
        if variant == "larc" and adapt:
            q, d = larc(w, g, lr, decay, trust_coefficient, clip, eps)
        m = momentum * m + q * d
        step = lr * (q * d + momentum * m if nesterov else m)
    state.update(m=m, ratio=q)
    return w - step


def laprop(w, g, state, lr, betas=(0.9, 0.999), eps=1e-15, weight_decay=0.0, caution=False):
    b1, b2 = betas
    v = b2 * state.get("v", 0.0) + (1 - b2) * g * g
    a = b1 * state.get("a", 0.0) + (1 - b1) * lr
    b = b2 * state.get("b", 0.0) + (1 - b2)
    m = b1 * state.get("m", 0.0) + lr * (1 - b1) * g / (np.sqrt(v / b) + eps)
    state.update(v=v, a=a, b=b, m=m)
    u = m
    if caution and w.size:
        k = m * g > 0
        u = m * k / max(np.mean(k), 0.001)
    return (w - (lr / a * u if a else 0)) * (1 - lr * weight_decay)


def adamax(w, g, state, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, bias_correction=True):
    b1, b2 = betas
    t = state.get("t", 0) + 1
    m = b1 * state.get("m", 0.0) + (1 - b1) * g
    u = np.maximum(b2 * state.get("u", 0.0), np.abs(g))
    state.update(t=t, m=m, u=u)
    s = lr / (1 - b1**t) if bias_correction else lr
    return w * (1 - lr * weight_decay) - s * m / (u + eps)


def lamb(w, g, state, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0, exclude_bias_n_norm=True):
    decay, adapt = decay_and_adapt(w, weight_decay, exclude_bias_n_norm)
    b1, b2 = betas
    t = state.get("t", 0) + 1
    m = b1 * state.get("m", 0.0) + (1 - b1) * g
    v = b2 * state.get("v", 0.0) + (1 - b2) * g * g
    r = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + decay * w
    q = norm(w) / norm(r) if adapt and norm(w) and norm(r) else 1.0
    state.update(t=t, m=m, v=v, ratio=q)
    return w - lr * q * r


def orthogonalised(u, steps=5):
    """The iteration is a polynomial in each singular value, so this needs none of its products."""
    left, s, right = np.linalg.svd(u / max(norm(u), 1e-7), full_matrices=False)
    for _ in range(steps):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return (left * s) @ right


def muon(
    w, g, state, lr, weight_decay=0.0, momentum=0.95, nesterov=True, steps=5, betas=(0.9, 0.999),
    eps=1e-8, precision=None, adapt=True,
):  # fmt: skip
    if adapt and w.ndim > 1 and w.size:
        m = state["m"] = momentum * state.get("m", 0.0) + (1 - momentum) * g
        u = ((1 - momentum) * g + momentum * m if nesterov else m).reshape(len(w), -1)
        step = 0.2 * np.sqrt(max(u.shape)) * orthogonalised(u, steps).reshape(w.shape)
    else:
        b1, b2 = betas
        t = state["t"] = state.get("t", 0) + 1
        m = state["m"] = b1 * state.get("m", 0.0) + (1 - b1) * g
        v = state["v"] = b2 * state.get("v", 0.0) + (1 - b2) * g * g
        step = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
    return w * (1 - lr * weight_decay) - lr * step
