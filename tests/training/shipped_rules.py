"""Every rule that the installed optax ships, made ready to train a small model."""

import inspect

import jax
import optax
from optax import contrib


def shipped():
    """The makers of rules, by name. Those that do not say what they return are listed."""
    unannotated = {"MultiSteps", "dog", "dowg", "monitor", "scale_by_factored_rms"}
    makers = {}
    for module in (optax, contrib):
        for name, value in vars(module).items():
            is_function = callable(value) and not inspect.isclass(value) and name[0] != "_"
            annotations = getattr(getattr(value, "func", value), "__annotations__", {})
            makes_rule = "GradientTransformation" in str(annotations.get("return"))
            if name in unannotated or (is_function and makes_rule):
                makers[name] = value
    del makers["inject_stateful_hyperparams"]  # This is a deprecated name of inject_hyperparams.
    return makers


MAKERS = shipped()
SGD = optax.sgd(0.05)


def everywhere(value):
    return lambda parameters: jax.tree.map(lambda _: value, parameters)


def matrices(parameters):
    return jax.tree.map(lambda array: array.ndim > 1, parameters)


def muon_axes(parameters):
    numbers = contrib.MuonDimensionNumbers(-1, -2)
    return jax.tree.map(lambda array: numbers if array.ndim == 2 else None, parameters)


def sam(**options):
    return contrib.sam(SGD, optax.chain(contrib.normalize(), optax.sgd(0.01)), **options)


# These rules are complete, and need more than a learning rate.
COMPLETE = {
    "MultiSteps": lambda make: make(optax.adam(0.05), 2),
    "adadelta": lambda make: make(1.0),
    "apply_if_finite": lambda make: make(SGD, 2),
    "chain": lambda make: make(optax.clip(1.0), SGD),
    "cocob": lambda make: make(),
    "conditionally_mask": lambda make: make(SGD, lambda step: step % 2 == 0),
    "conditionally_transform": lambda make: make(SGD, lambda step: step >= 0),
    "dadapt_adamw": lambda make: make(estim_lr0=0.01),
    "dog": lambda make: make(init_step=("distance", 0.05)),
    "dowg": lambda make: make(init_estim_sq_dist=0.01),
    "flatten": lambda make: make(optax.adam(0.05)),
    "inject_hyperparams": lambda make: make(optax.adam)(0.05),
    "lars": lambda make: make(10.0),
    "lbfgs": lambda make: make(),
    "lookahead": lambda make: make(SGD, 2, 0.5),
    "masked": lambda make: make(SGD, everywhere(True)),
    "mechanize": lambda make: make(optax.sgd(1.0), s_init=0.1),
    "measure_with_ema": lambda make: optax.chain(
        optax.monitor({"same": make(lambda grads: grads, 0.5)}), SGD
    ),
    "multi_transform": lambda make: make({"all": SGD}, everywhere("all")),
    "muon": lambda make: make(0.05, muon_weight_dimension_numbers=muon_axes),
    "named_chain": lambda make: make(("sgd", SGD)),
    "noisy_sgd": lambda make: make(0.05, 1e-12, key=0),
    "optimistic_adam": lambda make: optax.optimistic_adam_v2(0.05),  # The old one is deprecated.
    "partition": lambda make: make({"all": SGD}, everywhere("all")),
    "polyak_sgd": lambda make: make(0.05),
    "prodigy": lambda make: make(estim_lr0=0.01),
    "sam": lambda make: sam(),
    "scale": lambda make: make(-0.05),
    "scale_by_backtracking_linesearch": lambda make: optax.chain(optax.sgd(1.0), make(5)),
    "scale_by_learning_rate": lambda make: make(0.05),
    "scale_by_muon": lambda make: optax.chain(
        optax.masked(make(weight_dimension_numbers=muon_axes), matrices), SGD
    ),
    "scale_by_schedule": lambda make: make(lambda step: -0.05),
    "scale_by_zoom_linesearch": lambda make: optax.chain(optax.sgd(1.0), make(5)),
    "schedule_free": lambda make: make(SGD, 0.05),
    "selective_transform": lambda make: make(SGD, freeze_mask=False),
    "split_real_and_imaginary": lambda make: make(SGD),
    "with_extra_args_support": lambda make: make(SGD),
}

# These only change the gradients, and so come before SGD. Each has its arguments.
PARTS = {
    "adaptive_grad_clip": (0.1, 1e-3, -1),
    "add_decayed_weights": (0.01,),
    "add_noise": (1e-12, 0.5, 0),
    "clip": (0.1,),
    "clip_by_block_rms": (0.01,),
    "clip_by_global_norm": (0.1,),
    "ema": (0.5,),
    "freeze": (False,),
    "scale_by_distance_over_gradients": (0.1,),
    "monitor": ({"norm": optax.tree.norm},),
    "reduce_on_plateau": (0.5, 1, 1e-4, 0.0, 0, 2),
    "scale_by_rprop": (1.0,),
    "snapshot": ("norm", optax.tree.norm),
    "stateless": (lambda grads, parameters: grads,),
    "stateless_with_tree_map": (lambda grad, parameter: grad,),
    "trace": (0.5,),
}

# These go downhill by themselves, though they are named as parts.
DOWNHILL_PARTS = {"scale_by_cocob": (), "scale_by_madgrad": (0.05,)}

PER_EXAMPLE = {
    "dpsgd": lambda make: make(0.05, 1.0, 0.0, key=0),
    "differentially_private_aggregate": lambda make: optax.chain(make(1.0, 0.0, key=0), SGD),
}


def rule_named(name):
    """A maker that needs unknown arguments raises, so a new rule is covered or fails the test."""
    make = MAKERS[name]
    if name in COMPLETE | PER_EXAMPLE:
        return (COMPLETE | PER_EXAMPLE)[name](make)
    if name in DOWNHILL_PARTS:
        return make(*DOWNHILL_PARTS[name])
    if name == "set_to_zero":
        return optax.chain(optax.masked(make(), lambda tree: {n: "bias" in n for n in tree}), SGD)
    if name not in PARTS and "learning_rate" in inspect.signature(make).parameters:
        return make(0.05)
    return optax.chain(make(*PARTS.get(name, ())), SGD)
