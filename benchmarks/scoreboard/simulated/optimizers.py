import torch

from scoreboard.catalogue import Mechanism, fault, normal, uniform, variation


def adam_step(dtype, op=torch._fused_adamw_):
    weight, grad, mean = (normal(200, dtype=dtype) for _ in range(3))
    state = [weight], [grad], [mean], [uniform(200, dtype=dtype)], [], [torch.tensor(4.0).to("sim")]
    op(*state, lr=0.1, beta1=0.9, beta2=0.99, weight_decay=0.5, eps=1e-8, amsgrad=False, maximize=False)


@fault(Mechanism.WRONG_FORMULA, lambda: {"_fused_adamw_": lambda op, *args, **kw: torch._fused_adam_(*args, **kw)})
def decay_added_to_the_gradient(dtype):
    adam_step(dtype)


@fault(
    Mechanism.STALE_DATA,
    lambda: {"_fused_adamw_": lambda op, *args, **kw: op(*args[:5], [n - 1 for n in args[5]], **kw)},
)
def step_count_read_before_its_increment(dtype):
    adam_step(dtype)


def _checks_only_the_first_tensor(op, grads, found_inf, scale):
    op(grads[:1], found_inf, scale)
    op(grads[1:], found_inf.clone(), scale)


@fault(Mechanism.WRONG_TAIL, lambda: {"_amp_foreach_non_finite_check_and_unscale_": _checks_only_the_first_tensor})
def overflow_in_the_last_gradient_missed(dtype):
    grads = [normal(8, dtype=dtype), normal(8, dtype=dtype) / 0]
    torch._amp_foreach_non_finite_check_and_unscale_(grads, torch.zeros(1).to("sim"), torch.ones(1).to("sim"))


def _float32_hyperparameters(op, *args, **options):
    narrowed = {name: torch.tensor(value).item() for name, value in options.items() if isinstance(value, float)}
    return op(*args, **options | narrowed)


@variation(lambda: {"_fused_adamw_": _float32_hyperparameters})
def hyperparameters_in_float32(dtype):
    adam_step(dtype)
