"""What `make slow-test` runs in place of `make test`, beside the tests that are marked `slow` themselves."""

import re

#: Each is searched for in a test's id.
_PATTERNS = [
    # Other people's libraries, the examples, and an installation.
    r"/test_(peft|neighbours)\.py|test_packaging\.py::test_a_wheel",
    r"examples/|test_bmuf\.py::test_the_example|check/test_correct_scripts|grid/test_harmonics",
    # Namespaces, kills and signals.
    r"launch/test_machines|checkpoint/test_crashes",
    r"::test_(nothing_outlives_the_parent|loader_workers_outlive|a_writer_killed_at_any|a_signal_to_run_reaches)",
    r"::test_(a_signal_waits_for_the_background|two_machines_on_loopback)",
    # Jobs of many ranks. The strict backend runs each mesh in `make test`.
    r"conformance/test_meshes|strategies/test_pipeline_meshes",
    r"test_same_answer\.py.*-3-",
    r"::test_(a_grid_equals_one_process|three_processes_match_one|three_stages|a_checkpoint_moves_between_pipelines)",
    r"::test_(muon_and_adafactor_give_ddps_weights|no_rank_holds_the_whole_model|a_meshs_groups_have_one_worker)",
    r"grid/test_(conv|disco)\.py::test_output_and_gradients",
    # The engines that are not torch's own. Stages 2 and 3 and `ddp_sharded` keep their conformance in `make test`.
    r"conformance/.*(deepspeed_stage_1|offload|find_unused_parameters_true)",
    r"test_same_answer\.py.*lower.*deepspeed",
    r"test_techniques\.py.*(\[deepspeed|\[ddp_sharded|in_shared_memory)",
    r"test_deepspeed_(stage_3|weights)\.py|test_deepspeed\.py.*(offload|wrapped_or_compiled|zero_options)",
    r"checkpoint/test_loading\.py.*(deepspeed|fsdp)",
    r"conformance/test_resume\.py.*(deepspeed|ddp_sharded)|test_deepspeed\.py.*(stage_2|refused_with_the_reason)",
    r"test_rpc\.py::(?!test_every_optimizer_equals|test_a_signal_lets_every_driver)",
    r"checkpoint/test_stores|grid/test_training",
    # Further variants of what `make test` covers.
    r"test_own_chunked_loss\.py.*\[(?!.*the weight)",
    r"test_quantized\.py.*int8|test_half_weights\.py::test_the_weights_are_those_of_plain_autocast\[(?!plainly)",
    r"::test_(with_workers|reading_early_changes_neither|the_weights_and_the_scripts_values_come_along)",
    r"::test_(the_scripts_own_function_trains|a_resume_says_what_did_not_come_back|it_lists_an_autosave_folder)",
    r"strategies/test_(fsdp_weights|outside_lite|rank_state|sharding|gradient_hooks)\.py",
    r"test_tensor\.py::test_a_plan_trains|test_same_answer\.py::test_lower_precision",
    r"::test_(loading_leaves_the_loops_generators|a_stop_at_any_point_resumes|a_reproducible_run_resumes_on_another)",
    r"::test_(the_weights_do_not_depend_on_the_process_count|a_compiled_training_step_runs_with_the_checks)",
    # These mostly wait, or start interpreters.
    r"::test_(a_call_to_a_rank_that_is_gone_names_it|the_spawn_preset|spawned_ranks|arguments_go_in_and_a_large)",
    r"::test_(under_lite_run_a_script_may_still_start_torchs_group|any_rank_of_a_large_job_explains_its_timeout)",
    r"::test_(two_bare_launches_side_by_side|under_torchrun_lite_joins|doctor$|a_script_that_starts_itself_again)",
    r"::test_(a_new_process_goes_on_bit_identically|a_script_whose_first_process_raises|run_without_flags_leaves)",
    r"::test_(the_timeout_ends_the_job|a_rank_that_is_stuck_in_a_loader|a_step_that_one_rank_skips)",
    r"::test_(the_cause_is_printed_last|ddp_starts_the_script_again|under_lite_run_a_script_needs_no_launch)",
    r"test_cli\.py::test_run_|::test_only_the_import_changes",
]
_SLOW = re.compile("|".join(f"(?:{pattern})" for pattern in _PATTERNS))


def is_slow(test_id):
    return _SLOW.search(test_id) is not None
