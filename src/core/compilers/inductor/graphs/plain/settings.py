"""Checks that each setting of Inductor and AOTAutograd is at its default, or is known to be safe.

A setting is safe if torch's key covers its effect, and if under it lowering reads no rank, file or parameter's value,
and does not communicate.
"""

import builtins
import functools
import operator
import os
import sys
from types import SimpleNamespace
from typing import Any

from . import NotPlain

_INDUCTOR = """
    compile_threads worker_start_method worker_log_path worker_suppress_logging torchinductor_worker_logpath
    quiesce_async_compile_pool quiesce_async_compile_time compile_worker_watchdog_interval_seconds
    compile_worker_wait_timeout precompilation_timeout_seconds file_lock_timeout

    fx_graph_cache fx_graph_remote_cache autotune_local_cache autotune_remote_cache bundled_autotune_remote_cache
    bundle_triton_into_fx_graph_cache non_blocking_remote_cache_write cpp_cache_precompile_headers global_cache_dir
    use_static_cuda_launcher static_launch_user_defined_triton_kernels use_fast_triton_launcher

    debug disable_progress verbose_progress developer_warnings log_tlparse comment_origin benchmark_harness
    benchmark_kernel kernel_name_max_ops profiler_mark_wrapper_call annotate_training warn_mix_layout debug_fusion
    size_asserts nan_asserts scalar_asserts alignment_asserts assert_indirect_indexing runtime_triton_nan_asserts

    max_autotune max_autotune_pointwise max_autotune_reduction max_autotune_gemm max_autotune_gemm_backends
    max_autotune_conv_backends max_autotune_gemm_search_space max_autotune_flex_search_space autotune_fallback_to_aten
    autotune_num_choices_displayed max_autotune_report_choices_stats max_autotune_prune_choices_based_on_shared_mem
    autotune_in_subproc use_experimental_benchmarker coordinate_descent_tuning coordinate_descent_check_all_directions
    coordinate_descent_search_radius dynamic_scale_rblock benchmark_fusion benchmark_epilogue_fusion
    benchmark_template_fusion max_epilogue_benchmarked_choices max_template_fusion_benchmarked_choices

    pattern_matcher split_cat_fx_passes epilogue_fusion prologue_fusion epilogue_fusion_first aggressive_fusion
    max_fusion_size score_fusion_memory_threshold loop_ordering_after_fusion pick_loop_orders permute_fusion
    combo_kernels combo_kernels_autotune combo_kernel_allow_mixed_sizes combo_kernel_foreach_dynamic_shapes
    combo_kernel_per_subkernel_blocks combo_kernel_compile_time_autotune combo_kernel_peak_memory_pct_threshold
    max_pointwise_cat_inputs max_complex_pointwise_cat_inputs force_pointwise_cat conv_1x1_as_mm online_softmax
    split_reductions unroll_reductions_threshold realize_reads_threshold realize_opcount_threshold
    realize_acc_reads_threshold decompose_mem_bound_mm force_fuse_int_mm_with_mul use_mixed_mm
    layout_optimization force_layout_optimization keep_output_stride shape_padding force_shape_pad inplace_padding
    comprehensive_padding pad_channels_last pad_dynamic_shapes pad_outputs disable_padding_cpu padding_alignment_bytes
    inplace_buffers allow_buffer_reuse memory_planning reorder_for_locality reorder_for_peak_memory graph_partition
    assume_aligned_inputs assume_32bit_indexing unbacked_symint_fallback wrap_inductor_compiled_regions cpu_backend
    fallback_by_default selective_decompose use_dce use_pre_grad_passes use_joint_graph_passes use_post_grad_passes
    enable_auto_functionalized_v2 implicit_fallbacks joint_graph_constant_folding

    deterministic fallback_random align_random_eager use_fast_math force_same_precision emulate_precision_casts
    emulate_divison_rounding eager_numerics.division_rounding eager_numerics.disable_ftz

    cpp.vec_isa_ok cpp.cxx cpp.simdlen cpp.threads cpp.dynamic_threads cpp.descriptive_names cpp.enable_kernel_profile

    triton.cudagraphs triton.cudagraph_trees triton.cudagraph_skip_dynamic_graphs triton.cudagraph_capture_sizes
    triton.cudagraph_support_input_mutation triton.cudagraph_dynamic_shape_warn_limit triton.skip_cudagraph_warmup
    triton.reorder_for_reducing_graph_partitions triton.unique_kernel_names triton.unique_user_kernel_names
    triton.descriptive_names triton.autotune_pointwise triton.persistent_reductions triton.cooperative_reductions
    triton.mix_order_reduction triton.coalesce_tiling_analysis triton.prefer_nd_tiling triton.max_tiles
    triton.use_block_ptr triton.codegen_upcast_to_fp32 triton.enable_persistent_tma_matmul triton.enable_pdl
    triton.multi_kernel triton.native_matmul
"""
# From torch 2.12 to 2.15 its default is the working directory at import, which a program may leave. Only XPUs read it.
_INDUCTOR += "xpu.cutlass_dir"
# These shape what is traced, and so the graph itself.
_AUTOGRAD = """
    enable_autograd_cache enable_remote_autograd_cache strict_autograd_cache autograd_cache_normalize_inputs
    autograd_cache_allow_custom_autograd_functions unlift_effect_tokens selective_decompose donated_buffer
    force_non_lazy_backward_lowering backward_pass_autocast activation_memory_budget cse recompute_views
    aggressive_recomputation treat_parameters_as_free_to_save view_replay_for_aliased_outputs debug_assert
    debug_partitioner fake_tensor_allow_meta fake_tensor_allow_unsafe_data_ptr_access torch_compile_graph_format
    check_custom_op_aliasing error_on_custom_op_aliasing
"""
SAFE = {
    "torch._inductor.config": frozenset(_INDUCTOR.split()),
    "torch._inductor.config_comms": frozenset[str](),
    "torch._functorch.config": frozenset(_AUTOGRAD.split()),
}
_LOGS = "trace."  # All that `TORCH_COMPILE_DEBUG` writes.


def check() -> None:
    for module_name, safe in SAFE.items():
        for name, value in changed(module_name).items():
            if callable(value) or not (name in safe or name.startswith(_LOGS)):
                raise NotPlain(f"{module_name}.{name} is neither at its default nor known to be safe")
    if sys.modules["torch._inductor.compile_fx"].fx_compile_mode.name != "NORMAL":
        raise NotPlain("TORCHINDUCTOR_FX_COMPILE_MODE has them lowered in another way")


def changed(module_name: str) -> dict[str, Any]:
    """The settings that the program, or a variable, has given another value."""
    config = sys.modules.get(module_name)
    if config is None:
        return {}
    found = {}
    for name, default in _defaults(module_name).items():
        # Reading a deprecated setting warns, so only those that may have changed are read.
        if config._is_default(name) and config._config[name].default == default:
            continue
        value = operator.attrgetter(name)(config)
        if value != default:
            found[name] = value
    return found


@functools.cache
def _defaults(module_name: str) -> dict[str, Any]:
    """torch reads variables such as TORCHINDUCTOR_FREEZING into what it calls the defaults.

    So its module is run once more, with no variable set.
    """
    config = sys.modules[module_name]
    config_tools = sys.modules["torch.utils._config_module"]
    without_variables = {
        "os": _like(os, environ={}, getenv=lambda name, default=None: default),
        config_tools.__name__: _like(
            config_tools, install_config_module=lambda *_: None, get_tristate_env=lambda name, default=None: default
        ),
    }

    def import_module(name: str, *args: Any) -> Any:
        return without_variables.get(name) or builtins.__import__(name, *args)

    namespace: dict[str, Any] = {"__name__": module_name, "__package__": config.__package__}
    namespace["__builtins__"] = vars(builtins) | {"__import__": import_module}
    loader: Any = config.__loader__
    exec(loader.get_code(module_name), namespace)
    module = SimpleNamespace(**namespace)
    defaults = {}
    for name, entry in config._config.items():
        if getattr(entry, "alias", None) is None:
            value = operator.attrgetter(name)(module)
            defaults[name] = value.default if isinstance(value, config_tools._Config) else value
    return defaults


def _like(module: Any, **changes: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | changes)
