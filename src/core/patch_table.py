"""Every internal of another package that the library changes or reads. The manual's table is checked against this."""

import re
import sys
from dataclasses import dataclass

Version = tuple[int, ...]  # The first two numbers, or three for a package that changes its internals more often.
Release = tuple[int, int, int]


@dataclass(frozen=True)
class Target:
    """An attribute to patch, as `module:Class.name`, with the first and last versions of its package that need it."""

    path: str
    since: Version | None = None
    until: Version | None = None
    pythons: tuple[Release, Release] | None = None  # The first and last releases of Python that need it.
    is_new: bool = False  # The class or module has no such attribute: we add it, or only instances have it.
    in_place: bool = False  # The function's code is replaced, since others keep references to it.

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def attributes(self) -> list[str]:
        return self.path.partition(":")[2].split(".")

    def applies(self) -> bool:
        """Whether the installed version is in the range. The package must have been imported."""
        if self.pythons and not self.pythons[0] <= sys.version_info[:3] <= self.pythons[1]:
            return False
        if not (self.since or self.until):
            return True
        version = version_of(self.package, len(self.until or self.since or ()))
        return (self.since or version) <= version <= (self.until or version)


class Patch:
    """A group of targets that get the same hook. `purpose` completes the sentence "Without it there is no ..."."""

    def __init__(self, purpose: str, *targets: Target, is_temporary: bool = False, only_reads: bool = False) -> None:
        self.purpose, self.targets = purpose, targets
        self.is_temporary = is_temporary  # It is in place only during one call of ours, or under a setting.
        self.only_reads = only_reads  # Nothing is changed.


def version_of(package: str, numbers: int = 2) -> Version:
    return tuple(map(int, re.findall(r"\d+", str(getattr(sys.modules[package], "__version__", "")))[:numbers]))


_COMPILER = "triton.compiler.compiler"
_AUTOTUNER = "triton.runtime.autotuner:Autotuner"
_ASYNC_COMPILE = "torch._inductor.async_compile"
_CODECACHE = "torch._inductor.codecache"
_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache"
_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_OLD_HEURISTICS = "torch._inductor.triton_heuristics"
_PAD_MM = "torch._inductor.fx_passes.pad_mm"
_SELECTOR = "torch._inductor.select_algorithm:AlgorithmSelectorCache"
_TRITON_CODEGEN = "torch._inductor.codegen.triton:TritonScheduling"
_GRAPH_COMPILE = "torch._functorch._aot_autograd.graph_compile"
_C10D = "torch.distributed.distributed_c10d"

# Triton's compiler.
_KERNELS = "sharing of kernels"
KERNEL_COMPILE = Patch(
    _KERNELS, *(Target(f"{module}:compile", in_place=True) for module in (_COMPILER, "triton.compiler", "triton"))
)
KERNEL_NAME = Patch(_KERNELS, Target(f"{_COMPILER}:ASTSource.hash"))
KERNEL_CACHE = Patch(_KERNELS, Target(f"{_COMPILER}:get_cache_manager"))
_LAUNCHERS = "sharing of launchers"
LAUNCHER_BUILD = Patch(
    _LAUNCHERS,
    Target("triton.runtime.build:_compile_so", since=(3, 8)),
    Target("triton.runtime.build:compile_module_from_src", since=(3, 4), until=(3, 7), in_place=True),
    Target("triton.backends.nvidia.driver:compile_module_from_src", since=(3, 0), until=(3, 3)),
    Target("triton.backends.amd.driver:compile_module_from_src", since=(3, 0), until=(3, 3)),
    Target("triton.runtime.driver:CudaUtils.__init__", until=(2, 3)),
)
LAUNCHER_CACHE = Patch(
    _LAUNCHERS,
    Target("triton.runtime.build:get_cache_manager", since=(3, 4)),
    Target("triton.backends.nvidia.driver:get_cache_manager", since=(3, 0), until=(3, 3)),
    Target("triton.backends.amd.driver:get_cache_manager", since=(3, 0), until=(3, 3)),
    Target("triton.compiler.make_launcher:get_cache_manager", until=(2, 3)),
    Target("triton.runtime.driver:get_cache_manager", until=(2, 3)),
)
DEBUG_FOLDERS = Patch(
    "stock name for a kernel's dump and override folders",
    Target(f"{_COMPILER}:get_dump_manager", since=(3, 0)),
    Target(f"{_COMPILER}:get_override_manager", since=(3, 0)),
)
_STAGES = "compiling in workers, or dropping of candidates"
FRONT_END = Patch(_STAGES, Target(f"{_COMPILER}:ASTSource.make_ir", since=(3, 0)))
STAGES = Patch(
    _STAGES,
    Target("triton.backends.nvidia.compiler:CUDABackend.add_stages", since=(3, 0)),
    Target("triton.backends.amd.compiler:HIPBackend.add_stages", since=(3, 0)),
)
DRIVER_START = Patch(
    "note on a failed start of the driver",
    Target("triton.runtime.driver:_create_driver", since=(3, 0)),
    Target("triton.backends.nvidia.driver:CudaUtils.__init__", since=(3, 0)),
    Target("triton.runtime.driver:CudaUtils.__init__", until=(2, 3)),
)
FIRST_LAUNCH = Patch("note on a failed load or first launch", Target(f"{_COMPILER}:CompiledKernel.__init__"))
LATER_LAUNCH = Patch("note on a later launch that ends the program", Target("sys:excepthook"))
LAZY_IR = Patch("IR in a kernel that was received", Target(f"{_COMPILER}:CompiledKernel.__init__", since=(3, 2)))
_STABLE_KEYS = "key that is equal in all processes"
ORDERED_KEY = Patch(_STABLE_KEYS, Target(f"{_COMPILER}:frozenset", until=(2, 3), is_new=True))
LAUNCHER_KEY = Patch(_STABLE_KEYS, Target("triton.compiler.make_launcher:make_so_cache_key", until=(2, 3)))

# Triton's autotuner. Unlike `run`, these methods are called only for a new key.
_TUNING = "shared tuning"
TUNER_BENCH = Patch(_TUNING, Target(f"{_AUTOTUNER}._bench"))
TUNER_PRUNING = Patch(_TUNING, Target(f"{_AUTOTUNER}.prune_configs"))
TUNER_SUBCLASSES = Patch(_TUNING, Target(f"{_AUTOTUNER}.__init_subclass__", is_new=True))
_KEPT_WINNERS = "use of the winners that Triton has kept"
TUNER_DISK_CACHE = Patch(_KEPT_WINNERS, Target(f"{_AUTOTUNER}.check_disk_cache", since=(3, 4)))
TUNER_CACHE_MANAGER = Patch(
    _KEPT_WINNERS,
    Target("triton.runtime.cache:get_cache_manager", since=(3, 4), until=(3, 4)),
    Target("triton.runtime.autotuner:get_cache_manager", since=(3, 5)),
)
TUNER_ARGUMENTS = Patch("timing on copies", Target(f"{_AUTOTUNER}.nargs", is_new=True), is_temporary=True)
TUNER_TIMER = Patch("quick timing", Target(f"{_AUTOTUNER}.do_bench", since=(3, 2), is_new=True), is_temporary=True)
_BACKGROUND = "`background_tuning`"
TUNER_RUN = Patch(_BACKGROUND, Target(f"{_AUTOTUNER}.run", since=(3, 0)), is_temporary=True)
TUNER_CACHE = Patch(_BACKGROUND, Target(f"{_AUTOTUNER}.cache", since=(3, 0), is_new=True), is_temporary=True)

# Inductor.
_POOLS = "sizing of Inductor's worker pool for the node"
POOL_SIZE = Patch(_POOLS, Target(f"{_ASYNC_COMPILE}:SubprocPool.__init__", since=(2, 4)))
EXECUTOR_SIZE = Patch(
    _POOLS,
    Target(f"{_ASYNC_COMPILE}:ProcessPoolExecutor", since=(2, 4), until=(2, 5)),
    Target(f"{_ASYNC_COMPILE}:ProcessPoolExecutor", since=(2, 7), until=(2, 7)),
    Target(f"{_ASYNC_COMPILE}:TrackedProcessPoolExecutor", since=(2, 8)),
)
THREAD_POOL_SIZE = Patch(_POOLS, Target(f"{_ASYNC_COMPILE}:ThreadPoolExecutor", since=(2, 15)))
POOL_START = Patch(_POOLS, Target(f"{_ASYNC_COMPILE}:AsyncCompile.warm_pool", since=(2, 4)))
POOL_USE = Patch(
    _POOLS,
    Target(f"{_ASYNC_COMPILE}:AsyncCompile._use_process_pool", since=(2, 5), until=(2, 6)),
    Target(f"{_ASYNC_COMPILE}:AsyncCompile.use_process_pool", since=(2, 7)),
)
OWN_KERNELS = Patch(_POOLS, Target(f"{_ASYNC_COMPILE}:AsyncCompile.triton", since=(2, 4)))
WORKER_JOB = Patch(
    "sharing by Inductor's workers",
    Target("torch._inductor.compile_worker.subproc_pool:SubprocPool.submit", since=(2, 4)),
)
TIMING_JOB = Patch(
    "sharing under `autotune_in_subproc`", Target("torch._inductor.autotune_process:TuningProcess.put", since=(2, 8))
)
BINARY_FOLDER = Patch(
    "bundling of kernels with a cached graph",
    Target("torch._inductor.triton_bundler:triton_cache_dir", since=(2, 6)),
    Target(f"{_HEURISTICS}:triton_cache_dir", since=(2, 7)),
)
_INDUCTOR_TUNING = "shared tuning of Inductor's kernels"
INDUCTOR_BENCH = Patch(
    _INDUCTOR_TUNING,
    Target(f"{_HEURISTICS}:CachingAutotuner.bench", since=(2, 4)),
    Target(f"{_OLD_HEURISTICS}:CachingAutotuner.bench", until=(2, 3)),
)
EXTRA_CANDIDATES = Patch(
    _INDUCTOR_TUNING, Target(f"{_HEURISTICS}:CachingAutotuner._dynamic_scale_rblock", since=(2, 7), until=(2, 12))
)
_PADDING = "agreement on the padding of matrix products"
PADDING_DECISION = Patch(
    _PADDING,
    Target(f"{_PAD_MM}:should_pad_bench", until=(2, 5)),
    Target(f"{_PAD_MM}:_should_pad_bench", since=(2, 6), until=(2, 10)),
    Target(f"{_PAD_MM}:_should_pad", since=(2, 11)),
)
PADDING_LOOKUP = Patch(_PADDING, Target(f"{_PAD_MM}:get_cached_should_pad"))
# A newer torch may shape a graph in new ways, so what follows is off until it is checked.
OLDEST_INDUCTOR, NEWEST_INDUCTOR = (2, 7), (2, 16)
_TEMPLATES = "shared tuning of templates"
TEMPLATE_LOOKUP = Patch(_TEMPLATES, Target(f"{_SELECTOR}.lookup", since=(2, 7), until=NEWEST_INDUCTOR))
TEMPLATE_SELECTION = Patch(_TEMPLATES, Target(f"{_SELECTOR}.__call__", since=(2, 10), until=NEWEST_INDUCTOR))
_FUSION = "shared timing of fusions"
FUSION_TIMING = Patch(
    _FUSION, Target(f"{_TRITON_CODEGEN}.benchmark_codegened_module", since=(2, 7), until=NEWEST_INDUCTOR)
)
FUSION_CODE = Patch(
    _FUSION, Target(f"{_TRITON_CODEGEN}.generate_kernel_code_from_nodes", since=(2, 7), until=NEWEST_INDUCTOR)
)
FUSION_DECISION = Patch(
    _FUSION, Target("torch._inductor.scheduler:Scheduler.speedup_by_fusion", since=(2, 7), until=NEWEST_INDUCTOR)
)
_DESCENT = "shared coordinate descent"
DESCENT = Patch(
    _DESCENT,
    Target(f"{_HEURISTICS}:CachingAutotuner.coordinate_descent_tuning", since=(2, 7), until=(2, 8)),
    Target(f"{_HEURISTICS}:CachingAutotuner._coordinate_descent_tuning", since=(2, 9), until=NEWEST_INDUCTOR),
)
DESCENT_SEARCH = Patch(
    _DESCENT,
    Target(
        "torch._inductor.runtime.coordinate_descent_tuner:CoordescTuner.autotune", since=(2, 7), until=NEWEST_INDUCTOR
    ),
    is_temporary=True,
)
_QUEUE = "compiling of a graph's kernels on other ranks"
KERNEL_DEFINITION = Patch(_QUEUE, Target(f"{_TRITON_CODEGEN}.define_kernel", since=(2, 7), until=NEWEST_INDUCTOR))
KERNEL_LOAD = Patch(_QUEUE, Target(f"{_ASYNC_COMPILE}:AsyncCompile.triton", since=(2, 7), until=NEWEST_INDUCTOR))
STATIC_LOAD = Patch(
    _QUEUE, Target(f"{_HEURISTICS}:StaticTritonCompileResult.make_launcher", since=(2, 8), until=NEWEST_INDUCTOR)
)
_SHARED_GRAPHS = "sharing of graphs"
GRAPH_COMPILE = Patch(
    _SHARED_GRAPHS, Target("torch._inductor.compile_fx:_compile_fx_inner", since=(2, 7), until=NEWEST_INDUCTOR)
)
GRAPH_KEY = Patch(_SHARED_GRAPHS, Target(f"{_CODECACHE}:FxGraphCache.prepare_key", since=(2, 7), until=NEWEST_INDUCTOR))
GRAPH_FIND = Patch(
    _SHARED_GRAPHS, Target(f"{_CODECACHE}:FxGraphCache._lookup_graph", since=(2, 7), until=NEWEST_INDUCTOR)
)
GRAPH_SAVE = Patch(
    _SHARED_GRAPHS, Target(f"{_CODECACHE}:FxGraphCache._save_graph", since=(2, 7), until=NEWEST_INDUCTOR)
)
GRAPH_FOLDERS = Patch(
    _SHARED_GRAPHS,
    Target(f"{_CODECACHE}:FxGraphCache._get_tmp_dir", since=(2, 7), until=NEWEST_INDUCTOR),
    Target(f"{_AUTOGRAD_CACHE}:AOTAutogradCache._get_tmp_dir", since=(2, 7), until=NEWEST_INDUCTOR),
)
GRAPH_WRITE = Patch(
    _SHARED_GRAPHS,
    Target(f"{_CODECACHE}:write_atomic", since=(2, 7), until=NEWEST_INDUCTOR),
    Target(f"{_AUTOGRAD_CACHE}:write_atomic", since=(2, 7), until=NEWEST_INDUCTOR),
)
RANK_READ = Patch(
    _SHARED_GRAPHS, Target(f"{_C10D}:ProcessGroup.rank", since=(2, 7), until=NEWEST_INDUCTOR), is_temporary=True
)
GROUP_USE = Patch(
    _SHARED_GRAPHS, Target(f"{_C10D}:_rank_not_in_group", since=(2, 7), until=NEWEST_INDUCTOR), is_temporary=True
)
_TRACES = "archiving of AOTAutograd's entries"
TRACE = Patch(
    _TRACES, Target("torch._dynamo.backends.common:AotAutograd.__call__", since=(2, 7), until=NEWEST_INDUCTOR)
)
TRACE_FIND = Patch(_TRACES, Target(f"{_AUTOGRAD_CACHE}:AOTAutogradCache._lookup", since=(2, 7), until=NEWEST_INDUCTOR))
TRACE_SAVE = Patch(_TRACES, Target(f"{_AUTOGRAD_CACHE}:AOTAutogradCache.save", since=(2, 7), until=NEWEST_INDUCTOR))
BUNDLING = Patch(
    _SHARED_GRAPHS, Target("torch._inductor.triton_bundler:TritonBundler.put", since=(2, 7), until=NEWEST_INDUCTOR)
)
DONATED_BUFFERS = Patch(
    "key apart for a backward graph under `retain_graph`", Target(f"{_CODECACHE}:compiled_fx_graph_hash", since=(2, 6))
)
_MOVING, OLDEST_MOVED_GRAPH = "moving of a graph to another device", (2, 11)
TRACE_KEY = Patch(_MOVING, Target(f"{_AUTOGRAD_CACHE}:autograd_cache_key", OLDEST_MOVED_GRAPH, NEWEST_INDUCTOR))
KEY_PICKLER = Patch(
    _MOVING,
    Target(f"{_CODECACHE}:FxGraphCachePickler.persistent_id", OLDEST_MOVED_GRAPH, NEWEST_INDUCTOR, is_new=True),
    is_temporary=True,
)
KEY_LINES = Patch(
    _MOVING,
    Target(f"{_CODECACHE}:FxGraphCachePickler.debug_lines", OLDEST_MOVED_GRAPH, NEWEST_INDUCTOR),
    is_temporary=True,
)
OLDEST_EARLY_BACKWARD = (2, 11)
_BACKWARD = "lowering of the backward graph beside the forward"
AUTOGRAD_COMPILE = Patch(
    _BACKWARD, Target(f"{_GRAPH_COMPILE}:aot_stage2_autograd", since=OLDEST_EARLY_BACKWARD, until=NEWEST_INDUCTOR)
)
PARTITION = Patch(
    _BACKWARD, Target(f"{_GRAPH_COMPILE}:_aot_stage2a_partition", since=OLDEST_EARLY_BACKWARD, until=NEWEST_INDUCTOR)
)
FORWARD_COMPILE = Patch(
    _BACKWARD, Target(f"{_GRAPH_COMPILE}:_aot_stage2b_fw_compile", since=OLDEST_EARLY_BACKWARD, until=NEWEST_INDUCTOR)
)
BUNDLED_KERNELS = Patch(
    "check of a cached graph's kernels",
    Target("torch._inductor.triton_bundler:TritonBundler.read_and_emit", since=(2, 6)),
)
_FILES = "check of Inductor's files"
CODE_WRITE = Patch(_FILES, Target(f"{_CODECACHE}:write"))
FILE_WRITE = Patch(
    _FILES, Target(f"{_CODECACHE}:write_atomic"), Target(f"{_AUTOGRAD_CACHE}:write_atomic", since=(2, 5))
)
TUNING_WRITE = Patch(
    _FILES, Target("torch._inductor.runtime.autotune_cache:_LocalAutotuneCacheBackend._put", since=(2, 6), until=(2, 7))
)
LIBRARY_BUILD = Patch(_FILES, Target(f"{_CODECACHE}:_worker_compile_cpp", since=(2, 4)))
GRAPH_LOAD = Patch(_FILES, Target("torch._inductor.output_code:CompiledFxGraph.after_deserialization", since=(2, 6)))
KERNEL_SOURCE = Patch(_FILES, Target(f"{_ASYNC_COMPILE}:AsyncCompile.triton", since=(2, 4)))
_GRAPHS = "check of cached graphs"
GRAPH_LOOKUP = Patch(_GRAPHS, Target(f"{_CODECACHE}:FxGraphCache._lookup_graph"))
AUTOGRAD_LOOKUP = Patch(_GRAPHS, Target(f"{_AUTOGRAD_CACHE}:AOTAutogradCache._lookup", since=(2, 5)))
_INDUCTOR_NOTES = "note on the error of a generated kernel"
INDUCTOR_LAUNCHER = Patch(
    _INDUCTOR_NOTES,
    Target(f"{_HEURISTICS}:TritonCompileResult.make_launcher", since=(2, 7)),
    Target(f"{_HEURISTICS}:StaticTritonCompileResult.make_launcher", since=(2, 8)),
)
INDUCTOR_PRECOMPILE = Patch(
    _INDUCTOR_NOTES,
    Target(f"{_HEURISTICS}:CachingAutotuner.precompile", since=(2, 4)),
    Target(f"{_OLD_HEURISTICS}:CachingAutotuner.precompile", until=(2, 3)),
)
NO_CONFIGS_ERROR = Patch(_INDUCTOR_NOTES, Target(f"{_HEURISTICS}:NoTritonConfigsError.__init__", since=(2, 7)))
WRAPPING_ERRORS = Patch(
    _INDUCTOR_NOTES,
    Target("torch._dynamo.exc:BackendCompilerFailed.__init__"),
    Target("torch._inductor.exc:InductorError.__init__", since=(2, 7)),
)

# The rest of torch, and Python.
_SPANS = "split of a start's seconds in the report"
TRACING_SPAN = Patch(_SPANS, Target("torch._dynamo.convert_frame:_compile"))
LOWERING_SPAN = Patch(
    _SPANS,
    Target("torch._inductor.compile_fx:_compile_fx_inner", since=(2, 5)),
    Target("torch._inductor.compile_fx:fx_codegen_and_compile", until=(2, 4)),
)
FRAME_COMPILE = Patch("report of recompiles", Target("torch._dynamo.convert_frame:_compile"))
TRACED_GRAPH = Patch("advice on repeated blocks", Target("torch._dynamo.output_graph:OutputGraph.call_user_compiler"))
COMPILING_SPAN = Patch(
    _SPANS,
    Target(f"{_ASYNC_COMPILE}:AsyncCompile.wait", since=(2, 4)),
    Target(f"{_CODECACHE}:AsyncCompile.wait", until=(2, 3)),
    Target("torch.utils.cpp_extension:_jit_compile"),
)
PROCESS_GROUP = Patch("joining of the store before the first barrier", Target(f"{_C10D}:_update_default_pg"))
_AUTO = "`COMPILE_ONCE_AUTO`"
NEW_GROUP = Patch(
    f"long timeout for a new group under {_AUTO}", Target(f"{_C10D}:_register_process_group"), is_temporary=True
)
FIRST_KERNEL = Patch(
    f"activation at the first kernel under {_AUTO}",
    *(Target(f"triton.runtime.jit:{name}") for name in ("KernelInterface.__getitem__", "JITFunction.run")),
    is_temporary=True,
)
_EXTENSIONS = "guard against a killed or failed build of a C++ extension"
EXTENSION_BUILD = Patch(_EXTENSIONS, Target("torch.utils.cpp_extension:_jit_compile", until=(2, 13)))
EXTENSION_LOCK = Patch(_EXTENSIONS, Target("torch.utils.cpp_extension:FileBaton", until=(2, 13)))
PROBE_BACKWARD = Patch(
    "restoring of gradients after a probe of `choose()`", Target("torch.autograd:backward"), is_temporary=True
)
SUBPROCESS = Patch("guard on a fork beside a starting subprocess", Target("subprocess:Popen.__init__"))
SPAWNED_PROCESS = Patch(
    "sharing by spawned processes",
    Target("multiprocessing.process:BaseProcess._config", is_new=True),
    is_temporary=True,
)
AST_PARSE = Patch("guard on two threads that parse at once", Target("ast:parse", pythons=((3, 11, 0), (3, 11, 7))))

# Other compilers.
_CPP = "sharing of C++ kernels"
CPP_BUILD = Patch(_CPP, Target(f"{_CODECACHE}:_worker_compile_cpp", OLDEST_INDUCTOR, NEWEST_INDUCTOR))
CPP_HEADER = Patch(_CPP, Target(f"{_CODECACHE}:_precompile_header", since=(2, 8), until=NEWEST_INDUCTOR))
_CUTE, _CUTE_VERSIONS = "sharing of CuTe DSL's kernels", ((4, 6), (4, 9))
CUTE_PASSES = Patch(_CUTE, Target("cutlass.base_dsl.compiler:Compiler.compile", *_CUTE_VERSIONS))
_TILELANG, _TILELANG_VERSIONS = "sharing of TileLang's kernels", ((0, 1, 16), (0, 1, 16))
_KERNEL_CACHE = "tilelang.cache.kernel_cache:KernelCache"
TILELANG_COMPILE = Patch(_TILELANG, Target(f"{_KERNEL_CACHE}.cached", *_TILELANG_VERSIONS))
TILELANG_LOOKUP = Patch(_TILELANG, Target(f"{_KERNEL_CACHE}._load_kernel_from_disk", *_TILELANG_VERSIONS))
TILELANG_TUNER = Patch(
    "keeping of TileLang's tuning results on a network mount",
    Target("tilelang.autotuner.tuner:AutoTuner._get_cache_dir", *_TILELANG_VERSIONS),
    is_temporary=True,
)

# Trainers and data.
_STREAMING = "guard on mosaicml-streaming's shared memory"
STREAMING_PREFIX = Patch(_STREAMING, Target("streaming.base.dataset:get_shm_prefix"))
STREAMING_CLEANING = Patch(_STREAMING, Target("streaming.base.util:get_local_rank"))
_LIGHTNING = "lightning.pytorch"
LIGHTNING_STRATEGY = Patch(
    "warm-up under Lightning",
    *(
        Target(f"{_LIGHTNING}.strategies:Strategy.{method}")
        for method in ("training_step", "validation_step", "test_step", "predict_step")
    ),
    is_temporary=True,
)
TRANSFORMERS_TRAINER = Patch(
    "warm-up under Hugging Face",
    *(Target(f"transformers.trainer:Trainer.{method}") for method in ("training_step", "prediction_step")),
    is_temporary=True,
)
MUTED_LOGGERS = Patch(
    "muting of a trainer's loggers in a warm-up",
    Target(f"{_LIGHTNING}:Trainer._loggers", is_new=True),
    Target(f"{_LIGHTNING}.trainer.connectors.logger_connector.result:_ResultCollection.log"),
    Target("transformers.trainer:Trainer.log"),
    Target("composer.loggers:Logger.destinations", is_new=True),
    is_temporary=True,
)


def _reads(purpose: str, *paths: str, since: Version | None = None, until: Version | None = None) -> Patch:
    return Patch(purpose, *(Target(path, since, until) for path in paths), only_reads=True)


# What is only read or called. A name also stands for the attributes of its objects.
_INDUCTOR = "torch._inductor"
_GRAPH_VERSIONS: dict[str, Version] = {"since": OLDEST_INDUCTOR, "until": NEWEST_INDUCTOR}
READS = [
    _reads(_KERNELS, "triton.runtime.cache:FileCacheManager", "triton.runtime.jit:DependenciesFinder"),
    _reads(_KERNELS, "triton.runtime.driver:driver", "triton.backends:backends", since=(3, 0)),
    _reads("quick check for kernels from before the activation", "triton.runtime.cache:triton_key", since=(3, 5)),
    _reads("use of Triton's settings", "triton.knobs:cache", "triton.knobs:compilation", since=(3, 4)),
    _reads(_STAGES, "triton._C.libtriton:ir", "triton._C.libtriton:passes", f"{_COMPILER}:make_backend", since=(3, 0)),
    _reads(_TUNING, "triton.runtime.autotuner:Heuristics", "torch.utils._python_dispatch:_disable_current_modes"),
    _reads("check for symmetric memory", "torch.distributed._symmetric_memory:_SymmetricMemory", since=(2, 6)),
    _reads(
        "note on a kernel's error, from its frames", "triton.compiler.errors:CompilationError", f"{_COMPILER}:compile"
    ),
    _reads("stretching of timeouts", f"{_C10D}:_world", f"{_C10D}:_get_default_store"),
    _reads(_EXTENSIONS, "torch.utils.cpp_extension:JIT_EXTENSION_VERSIONER", until=(2, 13)),
    _reads(_CPP, f"{_INDUCTOR}.cpp_builder:CppBuilder", f"{_INDUCTOR}.exc:CppCompileError", **_GRAPH_VERSIONS),
    _reads(_CUTE, "cutlass._mlir.ir:Module", since=_CUTE_VERSIONS[0], until=_CUTE_VERSIONS[1]),
    _reads(
        _TILELANG,
        *(_KERNEL_CACHE, "tilelang.env:env", "tilelang.contrib.cc:get_cplus_compiler"),
        since=_TILELANG_VERSIONS[0],
        until=_TILELANG_VERSIONS[1],
    ),
    _reads("count of recompiles", "torch._dynamo.utils:counters", "torch._dynamo.utils:guard_failures"),
    _reads(_POOLS, f"{_INDUCTOR}.config:decide_compile_threads", f"{_INDUCTOR}.utils:cache_dir", until=(2, 3)),
    _reads(
        _POOLS, f"{_ASYNC_COMPILE}:_pool_set", f"{_INDUCTOR}.runtime.compile_tasks:_set_triton_ptxas_path", since=(2, 4)
    ),
    _reads(
        "check of a cached graph's kernels",
        f"{_INDUCTOR}.runtime.cache_dir_utils:cache_dir",
        f"{_INDUCTOR}.runtime.runtime_utils:triton_hash_to_path_key",
        since=(2, 7),
    ),
    _reads(_QUEUE, f"{_INDUCTOR}.virtualized:V", f"{_INDUCTOR}.utils:Placeholder", **_GRAPH_VERSIONS),
    _reads(
        _TEMPLATES,
        *(f"{_INDUCTOR}.select_algorithm:TritonTemplateCaller", f"{_INDUCTOR}.select_algorithm:ExternKernelCaller"),
        **_GRAPH_VERSIONS,
    ),
    _reads(_DESCENT, f"{_INDUCTOR}.runtime.coordinate_descent_tuner:get_field", **_GRAPH_VERSIONS),
    _reads(
        "test of whether a graph is plain",
        *(f"{_INDUCTOR}.lowering:lowerings", f"{_INDUCTOR}.decomposition:select_decomp_table"),
        *(f"{_INDUCTOR}.pattern_matcher:PatternMatcherPass", f"{_INDUCTOR}.codegen.common:device_codegens"),
        *(
            f"{_INDUCTOR}.compile_fx:fx_compile_mode",
            "torch.utils._config_module:ConfigModule",
            "torch._ops:OpOverload",
        ),
        *("torch._higher_order_ops.triton_kernel_wrap:kernel_side_table", "torch._functorch.config:donated_buffer"),
        **_GRAPH_VERSIONS,
    ),
    _reads(
        "telling of a log's read of the rank from others",
        "torch._dynamo.repro.after_aot:save_graph_repro",
        **_GRAPH_VERSIONS,
    ),
    _reads(
        _MOVING,
        *(f"{_CODECACHE}:FxGraphHashDetails", f"{_CODECACHE}:get_hash"),
        *(f"{_INDUCTOR}.output_code:CompiledFxGraph", f"{_INDUCTOR}.triton_bundler:TritonKernelArtifacts"),
        *(f"{_INDUCTOR}.runtime.hints:DeviceProperties", f"{_INDUCTOR}.cudagraph_utils:BoxedDeviceIndex"),
        *(f"{_ASYNC_COMPILE}:CompiledTritonKernels", "torch.storage:_load_from_bytes"),
        since=OLDEST_MOVED_GRAPH,
        until=NEWEST_INDUCTOR,
    ),
    _reads(
        _BACKWARD,
        *(f"{_GRAPH_COMPILE}:_aot_stage2b_bw_compile", f"{_INDUCTOR}.compile_fx:compile_fx_forward"),
        *(f"{_INDUCTOR}.graph:GraphLowering", f"{_INDUCTOR}.ir:Layout", "torch._dynamo.config:compiled_autograd"),
        "torch._guards:TracingContext",
        since=OLDEST_EARLY_BACKWARD,
        until=NEWEST_INDUCTOR,
    ),
]

PATCHES = [patch for patch in list(globals().values()) if isinstance(patch, Patch)] + READS
