"""How the tuned CUDA GEMM chooses its plan. The choice is plain C++, so none of this needs a GPU."""

import itertools
import math
import random

import pytest
import test_batched
import test_forced_plans
import test_tuned
import test_whole_batch

from fuselab.build import plans
from fuselab.build.plans import Config, EpilogueKind, Method

SMALL, TILES, SWAPPED, WHOLE_BATCH = Method
TRAINING = EpilogueKind.NORMALISING
FEATURES, DEPTH = 128, 64  # of a tile, and of a step


def random_problems(count, bits=(17, 14, 14)):
    draw = random.Random(0)
    for _ in range(count):
        epilogue = draw.choice([EpilogueKind.ELEMENTWISE, TRAINING, *EpilogueKind])
        is_plain = epilogue == EpilogueKind.ELEMENTWISE
        yield plans.describe(
            *(round(2 ** draw.uniform(0, most)) for most in bits),
            epilogue=epilogue,
            x_transposed=draw.random() < 0.3,
            weight_transposed=draw.random() < 0.3,
            matrices=draw.choice([1, 1, 1, 2, 5]) if is_plain else 1,
            sm_count=draw.choice([132, 114, draw.randint(2, 160)]),
        )


def every_candidate(method, problems):
    found = [(problem, plan) for problem in problems for plan in plans.candidates(problem) if plan.method == method]
    assert len(found) > 50
    return found


@pytest.mark.parametrize(
    ("shape", "linear", "with_batchnorm"),
    [
        ((1024, 8192, 8192), Config(TILES, 256, 1), Config(WHOLE_BATCH, 256, 1)),
        ((16384, 4096, 4096), Config(SWAPPED, 256, 1), Config(TILES, 256, 1)),
        ((1024, 1024, 1024), Config(TILES, 64, 1), Config(WHOLE_BATCH, 64, 1)),
        ((1024, 256, 256), Config(TILES, 32, 1), Config(TILES, 32, 1)),
        ((16, 8192, 8192), Config(TILES, 32, 2), Config(WHOLE_BATCH, 32, 2)),
        ((128, 256, 256), Config(SMALL), Config(SMALL)),
        ((37, 101, 53), Config(SMALL), Config(SMALL)),
    ],
    ids=str,
)
def test_the_choices_at_the_shapes_of_the_results(shape, linear, with_batchnorm):
    assert plans.choose(plans.describe(*shape)).config == linear
    assert plans.choose(plans.describe(*shape, epilogue=TRAINING)).config == with_batchnorm


def features_of(plan):
    """Names what sets a plan apart from plain tiles."""
    flags = {"split-K": plan.k_splits > 1, "clusters": plan.schedule.cluster == 2}
    flags |= {"small": plan.method == SMALL, "swapped": plan.method == SWAPPED}
    return {name for name, is_set in flags.items() if is_set}


def test_the_gpu_tests_shapes_take_the_paths_that_they_are_for():
    for name, shape in test_tuned.SHAPES.items():
        assert features_of(plans.choose(plans.describe(*shape))) == {name} - {"odd"}
    assert {plans.choose(plans.describe(*shape)).method for shape in test_tuned.SWAPPED_SHAPES} == {SWAPPED}
    for shape, tile_rows in test_whole_batch.SHAPES.items():
        plan = plans.choose(plans.describe(*shape, epilogue=TRAINING))
        assert (plan.tile_rows if plan.method == WHOLE_BATCH else None) == tile_rows
    batched = [plans.choose(plans.describe(*shape, matrices=matrices)) for matrices, *shape in test_batched.SHAPES]
    assert list(map(features_of, batched)) == [{"split-K"}, set(), {"clusters"}, {"swapped"}, set()]


def test_the_shapes_at_which_plans_are_forced_have_every_kind_of_plan():
    def kinds(problems):
        return {
            (plan.method, plan.tile_rows, plan.k_splits > 1, plan.schedule.cluster)
            for problem in problems
            for plan in plans.candidates(problem)
        }

    epilogues = EpilogueKind.ELEMENTWISE, TRAINING
    forced = [plans.describe(*shape, epilogue=one) for shape in test_forced_plans.SHAPES for one in epilogues]
    assert kinds(forced) == kinds(random_problems(1000))


def test_the_choice_is_the_first_of_the_cheapest_candidates_or_the_small_kernel():
    model, methods = plans.cost_model(), set()
    for problem in random_problems(1000):
        chosen, candidates = plans.choose(problem), plans.candidates(problem)
        configs = [plan.config for plan in candidates]
        assert chosen.config in configs and len(set(configs)) == len(configs)
        if chosen.method != SMALL:
            tiled = [plan for plan in candidates if plan.method != SMALL]
            assert chosen.config == min(tiled, key=lambda plan: plans.cost_ns(problem, plan, model)).config
        methods.add(chosen.method)
    assert methods == set(Method)


def test_the_cost_of_a_plan_worked_out_by_hand():
    """1024 x 8192 x 8192 in tiles of 256 rows is 256 work items, so two waves of 128 steps."""
    problem = plans.describe(1024, 8192, 8192, epilogue=TRAINING)
    costs = {plan.config: plans.cost_ns(problem, plan, plans.cost_model()) for plan in plans.candidates(problem)}
    tiles = 2 * (128 * (410 + 1408) + 500 + 22 * 256)
    splitting = second_pass = 1024 * 8192 * 8 // 3000
    waiting = tiles * 3 // 100 + 3500 + 2 * (1000 + 4 * 40 + 1024 * 8192 // 6000)
    assert costs[Config(TILES, 256, 1)] == splitting + tiles + 4000 + second_pass
    assert costs[Config(WHOLE_BATCH, 256, 1)] == splitting + tiles + waiting


@pytest.mark.parametrize("method", [TILES, SWAPPED, WHOLE_BATCH], ids=lambda method: method.name)
def test_the_work_items_cover_each_step_of_each_tile_once(method):
    for problem, plan in every_candidate(method, random_problems(120, bits=(12, 10, 11))):
        rows, features = (problem.n, problem.m) if method == SWAPPED else (problem.m, problem.n)
        items = plans.work_items(plan.schedule)
        tiles = itertools.product(range(problem.matrices), range(0, rows, plan.tile_rows), range(0, features, FEATURES))
        expected = [(*tile, step) for tile in tiles for step in range(math.ceil(problem.k / DEPTH))]
        covered = [(w.matrix, w.row, w.feature, w.first_step + step) for w in items for step in range(w.steps)]
        assert sorted(covered) == expected
        assert all(work.steps for work in items)
        assert len({(work.tile, work.k_split) for work in items}) == len(items)  # each has its own partial sums


@pytest.mark.parametrize("method", [TILES, SWAPPED, WHOLE_BATCH], ids=lambda method: method.name)
def test_a_schedule_fits_the_gpu_and_a_kernel_that_is_compiled(method):
    for problem, plan in every_candidate(method, random_problems(1000)):
        s = plan.schedule
        assert (s.swapped, s.whole_batch) == (method == SWAPPED, method == WHOLE_BATCH)
        assert s.tile_rows in ((128, 256) if s.swapped else (32, 64, 128, 256))
        assert 0 < s.blocks <= problem.sm_count and s.blocks % s.cluster == 0
        if s.k_splits > 1:
            assert s.tile_rows <= 128 and s.matrices * s.down * s.across * s.k_splits <= 2 * problem.sm_count


def test_the_two_blocks_of_a_cluster_load_the_same_rows():
    found = every_candidate(TILES, random_problems(400, bits=(12, 10, 12)))
    in_clusters = [plans.work_items(plan.schedule) for _, plan in found if plan.schedule.cluster == 2]
    assert len(in_clusters) > 20
    for items in in_clusters:
        places = [(work.matrix, work.row, work.first_step, work.steps) for work in items]
        assert places[::2] == places[1::2]


def test_in_a_half_type_each_tile_is_taken_whole_and_once_and_a_cluster_shares_its_rows():
    with_empty_tiles = 0
    for problem in random_problems(60, bits=(12, 10, 11)):
        problem.operand_type = problem.output_type = plans.ElementType.HALF
        problem.matrices = 1
        found = plans.candidates(problem)
        assert [plan.config for plan in found] == [Config(TILES, rows, 1) for rows in (256, 192, 128, 64)]
        for plan in found:
            items = plans.work_items(plan.schedule)
            tiles = sorted((work.row, work.feature) for work in items if work.feature < problem.n)
            assert tiles == [*itertools.product(range(0, problem.m, plan.tile_rows), range(0, problem.n, FEATURES))]
            assert {(work.first_step, work.steps) for work in items} == {(0, math.ceil(problem.k / DEPTH))}
            assert plan.schedule.blocks % plan.schedule.cluster == 0
            assert plan.schedule.cluster == 1 or [w.row for w in items[::2]] == [w.row for w in items[1::2]]
            with_empty_tiles += len(items) > len(tiles)
    assert with_empty_tiles > 10


def test_blocks_wait_only_for_items_of_their_own_wave():
    """An item of a later wave starts only when its block is free, so waiting for one could hang the GPU."""
    for problem, plan in every_candidate(WHOLE_BATCH, random_problems(300)):
        s = plan.schedule
        assert problem.epilogue == TRAINING and s.down <= 64
        if s.down > 1:
            waves = {(work.feature, item // s.blocks) for item, work in enumerate(plans.work_items(s))}
            assert len(waves) == s.across and s.cluster == 1


def test_a_refused_launch_leaves_only_plans_with_a_second_pass():
    problem = plans.describe(1024, 8192, 8192, epilogue=TRAINING)
    problem.whole_batch_refused = True
    assert {plan.method for plan in plans.candidates(problem)} == {TILES}


def test_operands_are_swapped_only_where_tma_can_read_x_and_no_statistics_are_gathered():
    for problem, _ in every_candidate(SWAPPED, random_problems(1000)):
        assert problem.epilogue not in (EpilogueKind.STATISTICS, TRAINING) and problem.m > problem.n
        assert not problem.x_layout or (problem.weight_layout and problem.m % 4 == 0)


@pytest.mark.parametrize(
    ("shape", "kind", "method", "is_inside"),
    [
        ((8192, 1024, 5632), EpilogueKind.GATE, TILES, True),
        ((16384, 256, 4096), EpilogueKind.GATE, TILES, True),
        ((32768, 4096, 512), EpilogueKind.GATE, SWAPPED, False),  # splitting x would cost more than the pass
        ((1024, 1023, 5632), EpilogueKind.UNPAIRED_GATE, TILES, False),
        ((16, 255, 512), EpilogueKind.UNPAIRED_GATE, SMALL, True),
    ],
    ids=str,
)
def test_where_a_gate_runs(shape, kind, method, is_inside):
    problem = plans.describe(*shape, epilogue=kind)
    plan = plans.choose(problem)
    assert (plan.method, not plans.has_second_pass(problem, plan)) == (method, is_inside)


def test_the_small_kernels_grid_covers_the_problem_with_4_to_32_warps_a_block():
    for problem, plan in every_candidate(SMALL, random_problems(1000)):
        grid = plan.small_grid
        assert not (problem.x_layout or problem.weight_layout) and problem.matrices == 1
        assert problem.epilogue != EpilogueKind.STATISTICS
        assert 4 <= grid.groups * grid.shares <= 32
        assert 4 * grid.groups >= problem.m and 4 * grid.blocks >= problem.n
        assert 128 * grid.shares * grid.rounds >= problem.k


def test_the_small_kernel_has_no_cost():
    problem = plans.describe(37, 101, 53)
    with pytest.raises(ValueError, match="small kernel"):
        plans.cost_ns(problem, plans.choose(problem), plans.cost_model())
