"""The tests that run on every version: one or two for each feature that reaches into torch or Triton."""

_BY_FILE = {
    "core/test_patches.py": [],
    "core/compilers/triton/test_kernel_key.py": [],
    "core/compilers/triton/test_kernels.py": [
        "test_rank_0_compiles_and_all_ranks_load_its_bytes",
        "test_a_second_job_finds_everything_in_cache",
        "test_launchers_are_linked_once",
        "test_a_compile_error_reaches_every_rank_that_needs_the_kernel[True]",
        "test_an_error_of_the_c_compiler_reaches_every_rank",
        "test_an_entry_that_is_on_no_list_is_offered_when_it_is_used",
    ],
    "core/compilers/autotune/test_autotune.py": [
        "test_one_winner_on_all_ranks_and_the_same_after_a_restart[False]",
        "test_a_cold_rank_0_takes_a_warm_nodes_winner",
        "test_candidates_compile_side_by_side_on_all_ranks_and_a_node_gets_only_the_winner",
    ],
    "core/compilers/triton/test_user_code.py": [],
    "core/compilers/triton/test_user_manager.py": [],
    "core/compilers/test_children.py": [],
    "core/compilers/autotune/test_kept_winners.py": [],
    "core/compilers/pool/test_workers.py": [
        "test_binaries_and_metadata_equal_those_of_a_compile_in_the_rank",
        "test_the_launcher_is_built_while_the_first_candidate_compiles",
    ],
    "core/compilers/autotune/test_drops.py": [
        "test_duplicates_and_candidates_that_need_too_much_reach_ptxas_on_no_rank[True]",
        "test_the_largest_tiles_of_a_matrix_product_and_of_flash_attention_are_kept",
    ],
    "core/compilers/autotune/test_background.py": [
        "test_ranks_start_on_the_quickest_candidate_and_all_move_to_one_winner[True]"
    ],
    "core/compilers/inductor/test_collector.py": [],
    "core/compilers/inductor/test_inductor.py": [
        "test_workers_compile_each_kernel_once_even_if_their_pool_predates_activation",
        "test_one_rank_times_the_padding_of_a_matrix_product_for_all",
    ],
    "core/compilers/inductor/test_decisions.py": [
        "test_ranks_on_different_devices_decide_each_thing_once_and_a_later_job_decides_nothing"
    ],
    "core/compilers/inductor/graphs/test_lowering.py": [
        "test_a_backward_graph_cached_with_donated_buffers_is_not_used_under_retain_graph[True]",
        "test_a_waiting_rank_lowers_the_backward_while_the_forward_is_lowered_and_guesses_its_padding",
        "test_a_warm_node_serves_a_cold_one_and_a_deleted_folder_is_a_cold_start",
    ],
    "core/compilers/inductor/graphs/test_names.py": [
        "test_a_rank_that_differs_lowers_its_own_graph_and_one_that_does_not_receives_it[2]"
    ],
    "core/compilers/inductor/graphs/test_plain.py": [
        "test_each_rank_lowers_a_graph_that_is_not_plain_and_says_why",
        "test_ordinary_graphs_are_lowered_once[True]",
        "test_all_that_torch_itself_sets_and_registers_is_plain",
    ],
    "core/archive/test_graphs.py": [
        "test_another_script_on_more_ranks_and_new_nodes_traces_lowers_compiles_and_tunes_nothing",
        "test_a_later_job_loads_only_the_winners_of_a_graphs_kernels",
        "test_an_edited_backward_runs_as_edited_and_one_that_is_not_is_not_traced_again",
        "test_a_later_job_may_retain_a_graph_that_the_first_did_not",
        "test_no_variables_value_is_in_the_archive",
    ],
    "core/compilers/test_verify.py": [
        "test_every_rank_compiles_every_kernel_and_a_healthy_job_has_no_difference",
        "test_every_rank_lowers_every_graph_and_a_healthy_job_has_no_difference",
    ],
    "core/compilers/inductor/test_async_compile.py": [],
    "core/compilers/autotune/test_stored_winners.py": [
        "test_a_stored_winner_that_no_longer_fits_is_replaced_by_an_agreed_one"
    ],
    "core/compilers/autotune/test_side_effects.py": [
        "test_a_tuner_that_communicates_is_timed_on_every_rank_as_on_stock_and_compiled_once",
        "test_a_dispatch_mode_sees_nothing_of_a_tuning",
    ],
    "core/exchange/test_claim_release.py": ["test_a_gluon_candidate_that_fails_is_dropped_at_once"],
    "core/distributed/test_barrier.py": ["test_ranks_enter_at_once_and_leave_together_every_time"],
    "core/distributed/test_process_group.py": [
        "test_collective_timeouts_are_stretched_inside_on_every_group[True]",
        "test_a_long_compile_names_a_timeout_that_cannot_be_stretched[check_each_collective]",
        "test_the_ranks_that_remain_after_shrink_group_go_on_sharing",
    ],
    "core/guards/test_fork.py": [
        "test_workers_forked_after_a_compile_neither_crash_nor_hang[True]",
        "test_a_child_leaves_a_dead_cycle_to_its_parent[True]",
    ],
    "core/test_activation.py": ["test_closing_undoes_everything"],
}

# A file with no names runs whole.
TESTS = [f"tests/{file}::{name}".rstrip(":") for file, names in _BY_FILE.items() for name in names or [""]]
