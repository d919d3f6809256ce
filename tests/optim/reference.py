"""The algorithms in float64 NumPy, on one flat vector. Nothing here comes from the package."""

import math
from dataclasses import dataclass

import numpy as np


def unit(x):
    length = np.linalg.norm(x)
    return x / length if length else x


def orth(a, b):
    return a - (a @ unit(b)) * unit(b)


@dataclass
class Reference:
    """Turbo; with `flatness=False`, only its sharpness half."""

    rho: object = 0.05
    lam: float = 0.2
    beta: object = 0.8
    k: int = 5
    k_growth: float = 10
    num_tasks: int | None = None
    trigger: object = 1.0
    trigger_decay: float = 0.9
    spread: str = "std"
    refresh: str = "step"
    cache_decay: float = 0.0
    rho_probe: object = None
    flatness: bool = True
    adaptive: bool = False
    compensate: bool = False

    task = None
    grad_evals = 0

    def now(self, setting):
        return setting(self.j) if callable(setting) else setting

    def fires(self, term, x):
        d = self.trigger_decay
        self.mu[term] = d * self.mu[term] + (1 - d) * x
        self.s[term] = d * self.s[term] + (1 - d) * (x - self.mu[term]) ** 2
        spread = math.sqrt(self.s[term]) if self.spread == "std" else self.s[term]
        return self.trigger is None or x >= self.mu[term] + self.now(self.trigger) * spread

    def due(self, term):
        if self.refresh == "step":
            return (self.j + 1) % self.k_t == 0
        return term not in self.filled or self.j - self.filled[term] >= self.k_t

    def adds(self, term, x):
        return self.fires(term, x) and (self.due(term) or term in self.filled)

    def store(self, term, new, gradient):
        along = new @ unit(self.v[term]) if term in self.filled else 0
        best = along / np.linalg.norm(gradient)
        best = min(1, max(-1, best)) if self.compensate else best
        self.b[term] = max(0, 0.8 * self.b[term] + 0.2 * best)
        self.fits[term] = (
            along / np.linalg.norm(new),
            np.linalg.norm(new) / np.linalg.norm(gradient),
        )
        self.v[term] = self.cache_decay * self.v[term] + (1 - self.cache_decay) * new
        self.filled[term] = self.j

    def recall(self, term, gradient):
        beta = self.b[term] if self.beta == "auto" else self.beta
        return beta * np.linalg.norm(gradient) * unit(self.v[term])

    def step(self, theta, gradient, task):
        """Returns the corrected gradient, and sets `path` to what happened to each term."""

        def grad(point):
            self.grad_evals += 1
            return gradient(point)

        if task != self.task:
            self.task, self.j, self.filled = task, 0, {}
            self.mu, self.v = dict.fromkeys("sf", 0.0), dict.fromkeys("sf", 0.0)
            self.b, self.fits = dict.fromkeys("sf", 0.0), {}
            self.s = dict.fromkeys("sf", 1e-16 if self.spread == "std" else 1e-8)
        growth = math.floor(self.k_growth * task / self.num_tasks) if self.num_tasks else 0
        self.k_t = self.k + growth
        rho = self.now(self.rho)
        rho_probe = rho if self.rho_probe is None else self.now(self.rho_probe)
        if self.compensate:
            rho, rho_probe = rho * self.k_t**0.5, rho_probe * self.k_t**0.5

        def towards(point, x):
            return np.abs(point) * unit(np.abs(point) * x) if self.adaptive else unit(x)

        g = grad(theta)
        g_s, theta_p, g_0, g_f = g, theta, g, 0.0
        sharp = flat = "off"
        if self.adds("s", g @ g):
            if self.due("s"):
                sharp, g_s = "refresh", grad(theta + rho * towards(theta, g))
                self.store("s", orth(g_s, g), g)
                theta_p = theta + rho * towards(theta, g_s - g)
            else:
                sharp, g_s = "reuse", g + self.recall("s", g)
                theta_p = theta + rho * towards(theta, self.v["s"])
            if self.flatness and (self.beta != "auto" or self.due("f")):
                g_0 = grad(theta_p)
        if self.flatness and self.adds("f", g_0 @ g_0):
            if self.due("f"):
                flat, g_f = "refresh", grad(theta_p + rho_probe * towards(theta_p, g_0)) - g_0
                self.store("f", orth(g_f, g_0), g_0)
            else:
                flat, g_f = "reuse", self.recall("f", g_0) + (0 if self.beta == "auto" else g_0)
        self.j += 1
        self.path, self.norms = (sharp, flat), (np.linalg.norm(g), np.linalg.norm(g_0))
        return g_s + self.lam * g_f
