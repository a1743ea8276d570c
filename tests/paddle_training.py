"""Training steps that Paddle builds, with its Executor as the oracle. Importing this needs Paddle."""

from contextlib import contextmanager

import numpy as np
import paddle

import distir

SPLIT_EVERYTHING = distir.CostModel(latency=0.0, flops=1.0)


@contextmanager
def static_mode():
    """Paddle orders ops by their names for a tensor, and would race on two names for one."""
    flag = "FLAGS_new_executor_sequential_run"
    before = paddle.get_flags(flag)
    paddle.set_flags({flag: True})
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()
        paddle.set_flags(before)


class Oracle:
    """A static program, of which `build` gives the outputs by name, and its state in Paddle's scope."""

    def __init__(self, build):
        self.program, start = paddle.static.Program(), paddle.static.Program()
        self._scope, self._executor = paddle.static.Scope(), paddle.static.Executor(paddle.CPUPlace())
        with static_mode(), paddle.static.scope_guard(self._scope), paddle.utils.unique_name.guard():
            with paddle.static.program_guard(self.program, start):
                self._outputs = build()
                for name, value in self._outputs.items():
                    paddle._pir_ops.set_persistable_value(value, name)
            self.module = distir.from_paddle(self.program)
            self._executor.run(start)
        attrs = (op.attrs() for op in self.program.global_block().ops)
        names = [each.get("parameter_name") or each.get("name") for each in attrs]
        self._kept = [name for name in names if name and self._scope.find_var(name)]

    def state(self):
        return {name: np.array(self._scope.find_var(name).get_tensor()) for name in self._kept}

    def step(self, inputs):
        with static_mode(), paddle.static.scope_guard(self._scope):
            feeds = {name: array.copy() for name, array in inputs.items()}
            arrays = self._executor.run(self.program, feeds, list(self._outputs.values()))
        return dict(zip(self._outputs, arrays))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def parameter(name, array):
    initializer = paddle.nn.initializer.Assign(array)
    return paddle.create_parameter(array.shape, array.dtype.name, name=name, default_initializer=initializer)


def partitioned(module, mesh, placements):
    return distir.partition(distir.annotate(module, distir.Mesh(mesh), placements), SPLIT_EVERYTHING)
