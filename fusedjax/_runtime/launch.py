"""The one place that launches a Triton kernel: on a GPU, under `vmap`, or in the interpreter."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax.custom_batching import sequential_vmap

from fusedjax._base import varying
from fusedjax._runtime import assembler, precompile
from fusedjax._runtime.hardware import Gpu

Arrays = dict[str, jax.Array]


def interpreter_block(size: int, least: int) -> int:
    """Returns a block that cuts an axis in a few: enough to test the edges, and no slower."""
    return min(1024, max(least, 2 ** (size // 4).bit_length()))


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to run a kernel.

    Attributes:
        kernel: A `triton.jit` function.
        gpu: What to compile it for.
        programs: The size of the grid. It has one axis, since the others stop at 65,535.
        constants: The kernel's `tl.constexpr` arguments, and any plain integers. Those come after
            its arrays, and launches that differ only in them share a compiled kernel.
        descriptors: The block shape of each array to pass as a tensor descriptor, not a pointer.
    """

    kernel: Any
    gpu: Gpu
    programs: int
    constants: Mapping[str, Any]
    descriptors: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    num_warps: int = 4
    num_stages: int = 1

    def __call__(
        self,
        inputs: Mapping[str, jax.Array | None],
        outputs: Mapping[str, jax.ShapeDtypeStruct | jax.Array | None],
    ) -> Arrays:
        """Runs the kernel, and returns the outputs that are not `None`.

        Both mappings go by the names of the kernel's parameters. An output given as a shape
        starts uninitialised; one given as an array is updated in place.
        """
        self._check_names([*inputs, *outputs, *self.constants])
        absent = {name: None for name, value in {**inputs, **outputs}.items() if value is None}
        read = {name: value for name, value in inputs.items() if value is not None}
        fresh = {
            name: out for name, out in outputs.items() if isinstance(out, jax.ShapeDtypeStruct)
        }
        updated = {name: out for name, out in outputs.items() if isinstance(out, jax.Array)}
        launch = dataclasses.replace(self, constants={**self.constants, **absent})
        results = sequential_vmap(functools.partial(launch._run, fresh))(read, updated)
        # Both ways of running type their results as replicated, which would hide a missing sum.
        return varying.along(varying.axes_of((read, updated)), results)

    def _check_names(self, names: list[str]) -> None:
        # jax-triton would take a misspelt name for a constant.
        expected = list(inspect.signature(self.kernel.fn).parameters)
        if sorted(names) != sorted(expected):
            raise TypeError(f"{self.kernel.fn.__name__} takes {expected}. Received {names}.")

    def _run(self, fresh: dict[str, jax.ShapeDtypeStruct], read: Arrays, updated: Arrays) -> Arrays:
        if self.gpu.interpreted:
            from fusedjax._runtime.interpreter import interpret

            arguments = (self.kernel, self.programs, self.constants, self.descriptors)
            return interpret(*arguments, read, updated, fresh)
        return self._call_triton(fresh, read, updated)

    def _call_triton(
        self, fresh: dict[str, jax.ShapeDtypeStruct], read: Arrays, updated: Arrays
    ) -> Arrays:
        # A descriptor needs a buffer to describe.
        blank = {name: out for name, out in fresh.items() if name in self.descriptors}
        updated = updated | {
            name: jax.lax.empty(out.shape, out.dtype) for name, out in blank.items()
        }
        # XLA fuses a call with a slice that it reads or writes, and then loses which results are
        # its operands' buffers. The kernel would write to one place, and the result lie in another.
        keep_apart = jax.lax.optimization_barrier if updated else lambda arrays: arrays
        operands: Arrays = keep_apart(read | updated)
        parameters = inspect.signature(self.kernel.fn).parameters
        given = [name for name in parameters if name in operands]
        results = fresh | updated
        created = [name for name in parameters if name in results and name not in updated]
        # JAX hands the kernel the operands' buffers and then the results', whatever their names.
        if [name for name in parameters if name in given + created] != given + created:
            raise TypeError(f"{self.kernel.fn.__name__} must declare {given} before {created}.")
        written = [*created, *updated]
        with warnings.catch_warnings():
            # `jax.new_ref` is its replacement, but loses its type inside `shard_map`.
            warnings.filterwarnings("ignore", "input_output_aliases", DeprecationWarning)
            arrays = self._bind(
                operands,
                out_type=[results[name] for name in written],
                input_output_aliases={given.index(name): written.index(name) for name in updated},
                grid=self._precompiling_grid(fresh | operands),
            )
        return keep_apart(dict(zip(written, arrays, strict=True)))

    def _precompiling_grid(self, arrays: Mapping[str, Any]) -> precompile.Grid:
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
        # The compiler takes results for operands. `keep_unused` keeps a call that has no result.
        alone = jax.jit(functools.partial(self._bind, out_type=[], grid=1), keep_unused=True)
        settings = (tuple(each.items()) for each in (self.constants, self.descriptors, shapes))
        identity = self.kernel.fn, self.gpu, self.num_warps, self.num_stages, *settings
        precompile.expect(identity, lambda: alone.trace(shapes).lower(lowering_platforms=("cuda",)))
        return precompile.Grid(self.programs, identity)

    def _bind(self, arrays: Arrays, **options: Any) -> Any:
        import jax_triton

        described = {
            name: jax_triton.TensorDescriptor.from_array(arrays[name], block_shape)
            for name, block_shape in self.descriptors.items()
        }
        return jax_triton.triton_call(
            kernel=self.kernel,
            name=self.kernel.fn.__name__.lstrip("_"),
            num_warps=self.num_warps,
            num_stages=self.num_stages,
            compute_capability=self.gpu.capability,
            backend_options={
                "enable_fp_fusion": True,
                "ptx_version": _ptx_version(self.gpu.capability),
            },
            **options,
            **(arrays | described),
            **self.constants,
        )


def _ptx_version(capability: int) -> int:
    """Triton would write for the ptxas that it ships, and JAX's may refuse so new a version."""
    from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version

    version = ptx_get_version(get_ptxas(capability).version)
    if found := assembler.find():
        return min(version, ptx_get_version("{}.{}".format(*found.release)))
    return version
