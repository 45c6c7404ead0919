// The choice of a plan as a library of its own, for fuselab/build/plans.py. It needs no CUDA.
#include "cuda/tuned/cost_model.h"

using namespace fuselab::tuned;

extern "C" void get_cost_model(CostModel* model) { *model = {}; }

extern "C" void choose_plan(const Descriptor* d, const CostModel* model, Plan* plan) { *plan = choose(*d, *model); }

// Writes as many plans as there is room for, and returns how many there are.
extern "C" int list_plans(const Descriptor* d, Plan* plans, int room) {
  int count = 0;
  for_each_plan(*d, [&](const Plan& plan) {
    if (count < room) plans[count] = plan;
    ++count;
  });
  return count;
}

extern "C" int64_t cost_of_plan(const Descriptor* d, const Plan* plan, const CostModel* model) {
  return cost_of(*d, plan->schedule, *model);
}

extern "C" bool has_second_pass(const Descriptor* d, const Plan* plan) {
  return needs_second_pass(*d, plan->config.method);
}

// Writes each of a schedule's work items.
extern "C" void list_work(const Schedule* schedule, Work* work) {
  for (int item = 0; item < schedule->work_items(); ++item) work[item] = (*schedule)[item];
}
