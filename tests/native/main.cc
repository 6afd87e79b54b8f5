// Drives the CPU handlers as XLA would. Usage: native_checks CASES [FIRST_SEED]
// A case depends on its seed alone, so `native_checks 1 SEED` repeats one that failed.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "calls/corruptions.h"
#include "calls/frozen.h"
#include "calls/problems.h"
#include "cpu/isa/isa.h"
#include "cpu/kernels/contracts/quantized.h"
#include "host/runtime.h"
#include "oracle/reference.h"

namespace checks {
namespace {

using xdnn::cpu::Isa;
using Timing = Pool::Timing;

// A slow build lowers MOST_WORK. Negative seeds keep the size that some kernels need.
constexpr Index kSmallWork = 50'000, kThreadedWork = MOST_WORK, kFullWork = 12'000'000;

struct Tally {
  Index problems = 0, calls = 0, values = 0, open_values = 0, open_problems = 0;
  Index refused = 0, accepted = 0, failed_allocations = 0;
  std::map<std::string, std::map<std::string, Index>> kernels;  // By instruction set.
  std::set<std::string> kinds;
} tally;

void require(bool condition, const std::string& complaint) {
  if (condition) return;
  const std::string isa(xdnn::cpu::current_isa().name);
  std::fprintf(stderr, "FAILED on %s: %s\n", isa.c_str(), complaint.c_str());
  std::_Exit(1);
}

// A crash cannot say what was running, so this does beforehand.
void announce(Index seed, const Request& request) {
  std::printf("seed %ld: %s\n", seed, request.describe().c_str());
  std::fflush(stdout);
}

Outcome run(const Request& request, int threads, Timing timing, Guard guard) {
  ++tally.calls;
  Pool pool(threads, timing);
  return call(request, pool, guard);
}

Outcome run_alone(const Request& request, Guard guard) {
  return run(request, 0, Timing::kInline, guard);
}

void require_right(const Outcome& outcome, const Expected& expected) {
  require(outcome.code == XLA_FFI_Error_Code_OK, outcome.message);
  const std::string complaint = mismatch(outcome.results, expected);
  require(complaint.empty(), complaint);
}

// Of two NaNs, which one a sum keeps depends on the order of an instruction's operands.
void require_same_bits(const Outcome& outcome, const Outcome& first) {
  require(outcome.code == XLA_FFI_Error_Code_OK, outcome.message);
  for (std::size_t i = 0; i < first.results.size(); ++i) {
    const Tensor &a = outcome.results[i], &b = first.results[i];
    const auto same = [](double x, double y) {
      return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
    };
    require(a.bytes == b.bytes || std::ranges::equal(a.values(), b.values(), same),
            "the bits depend on the threads, or on what the buffers held");
  }
}

// What each run must reach: a target with a microkernel, or with loops of another family.
std::string kind_of(const Isa& isa, const std::string& target, const std::string& kernel) {
  const bool winograd = kernel.find("Winograd") != std::string::npos;
  return target + " on " + std::to_string(isa.routines->vector_bytes) +
         "-byte vectors: " + (winograd ? "Winograd" : kernel);
}

bool serves(const xdnn::cpu::Microkernel& kernel, const std::string& target) {
  using enum xdnn::cpu::Form;
  if (target.starts_with("attention")) {
    const bool takes_type =
        kernel.a_type == xdnn::DType::kF32 || kernel.a_type == xdnn::DType::kBF16;
    return kernel.form == kOuter && takes_type &&
           !std::string_view(kernel.name).ends_with("narrow");
  }
  if (target == "matmul") return kernel.form == kOuter || kernel.form == kDot;
  if (!target.starts_with("convolution")) return false;
  if (!target.ends_with("weights")) return kernel.form != kGroupedGradient;
  // A weight gradient has 8 columns or more.
  const bool too_narrow = std::string_view(kernel.name).ends_with("narrow") && kernel.columns < 8;
  return kernel.form != kGrouped && kernel.form != kDot && xdnn::is_float(kernel.a_type) &&
         !too_narrow;
}

// In place of a target, for the kernels that only packed weights reach.
constexpr char kFrozenLayer[] = "frozen layer";

std::set<std::string> all_kinds() {
  std::set<std::string> kinds;
  for (const Isa& isa : xdnn::cpu::supported_isas()) {
    for (const std::string target : kTargets) {
      for (const auto* kernel : isa.microkernels) {
        if (kernel->needed_bound == xdnn::cpu::WeightBound::kSmallQuads)
          kinds.insert(kind_of(isa, kFrozenLayer, kernel->name));
        else if (serves(*kernel, target))
          kinds.insert(kind_of(isa, target, kernel->name));
      }
      if (target.starts_with("convolution")) kinds.insert(kind_of(isa, target, "Winograd"));
      if (target.starts_with("convolution"))
        kinds.insert(kind_of(isa, target, "f32 sliding depthwise"));
      for (const char* rows : {"whole rows", "split rows"}) {
        if (Request{target}.is_norm()) kinds.insert(kind_of(isa, target, rows));
      }
      for (const char* pixels : {"whole channels", "split pixels"}) {
        if (Request{target}.is_channel_norm()) kinds.insert(kind_of(isa, target, pixels));
      }
      if (Request{target}.is_softmax()) kinds.insert(kind_of(isa, target, "whole rows"));
    }
    kinds.insert(kind_of(isa, "attention", "keys in place"));
    kinds.insert(kind_of(isa, "matmul", "matrix-vector"));
    for (const std::string bits : {"4", "8"}) {
      for (const std::string kernel : {"matrix-vector", "f32"})
        kinds.insert(
            kind_of(isa, "dequantizing_matmul", kernel + ", dequantizing " + bits + " bits"));
      kinds.insert(
          kind_of(isa, "quantizing_matmul", "int" + bits + " in groups, " + isa.quantized->name));
    }
    kinds.insert(kind_of(isa, "column_sums", "column sums"));
    kinds.insert(kind_of(isa, "concatenate", "copies"));
    kinds.insert(kind_of(isa, "elementwise", "elementwise"));
    kinds.insert(kind_of(isa, "max_pool", "max-pool"));
  }
  return kinds;
}

// On each instruction set that has another kernel for it.
void check_problem(Index seed, bool only_new_kinds) {
  Random random(seed);
  const Index work = seed < 0 ? kFullWork : random.one_in(2) ? kSmallWork : kThreadedWork;
  const Request request = random_problem(random, work);
  std::set<std::string> done;
  Expected expected;
  for (const Isa& isa : xdnn::cpu::supported_isas()) {
    xdnn::cpu::use_isa(isa.name);
    const std::string kernel = plan(request).kernel, kind = kind_of(isa, request.target, kernel);
    const int threads = random.of({2, 3, 4, 7, 20});
    const Timing timing = random.of(
        {Timing::kThreads, Timing::kThreads, Timing::kThreads, Timing::kInline, Timing::kLate});
    const bool is_new = tally.kinds.insert(kind).second;
    if (!done.insert(kind).second || (only_new_kinds && (!is_new || kernel.empty()))) continue;
    if (expected.empty()) {
      announce(seed, request);
      expected = expected_results(request);
      ++tally.problems;
      tally.values += Index(expected[0].size());
      const Index open = std::ranges::count_if(expected[0], &Estimate::is_open);
      tally.open_values += open;
      tally.open_problems += 2 * open > Index(expected[0].size());
    }
    if (!kernel.empty()) ++tally.kernels[std::string(isa.name)][kernel];
    const bool swapped = seed % 2;
    const Outcome alone = run_alone(request, swapped ? Guard::kBefore : Guard::kAfter);
    require_right(alone, expected);
    require_same_bits(run(request, threads, timing, swapped ? Guard::kAfter : Guard::kBefore),
                      alone);
  }
}

// A result may take the place of a step's operand.
void check_overwriting(Request layer, const Outcome& apart, int threads) {
  const Tensor& result = layer.results[0];
  for (Index i = 2; i < std::ssize(layer.operands); ++i) {
    if (layer.operands[i].shape != result.shape || layer.operands[i].type != result.type) continue;
    layer.overwritten = i;
    require_same_bits(run(layer, threads, Timing::kThreads, Guard::kBefore), apart);
  }
}

// Packed weights give the right values, and a chain the bits of its layers in turn.
void check_frozen_layers(Index seed, bool large) {
  Random random(seed << 16);
  xdnn::cpu::use_isa(random.element(xdnn::cpu::supported_isas()).name);
  std::vector<Request> layers = random_layers(random, large);
  Outcome last;
  for (Request& layer : layers) {
    if (&layer != &layers[0]) layer.operands[0] = last.results[0];
    announce(seed, layer);
    const Expected expected = large ? Expected() : expected_results(layer);
    if (const auto layout = plan(layer).packing; layout.width) layer = packed(layer, layout);
    tally.kinds.insert(kind_of(xdnn::cpu::current_isa(), kFrozenLayer, plan(layer).kernel));
    last = run_alone(layer, Guard::kAfter);
    require(last.code == XLA_FFI_Error_Code_OK, last.message);
    if (!large) require_right(last, expected);
    if (layer.attributes.contains("packed_shape")) check_overwriting(layer, last, seed % 3);
  }
  Request chain = chained(layers);
  announce(seed, chain);
  const Guard guard = random.of({Guard::kAfter, Guard::kBefore});
  require_same_bits(run(chain, random.of({0, 2, 2, 3}), Timing::kThreads, guard), last);
  if (large) return;
  // Whatever it makes of a wrong call, it must stay within its buffers.
  for (auto& [name, attribute] : chain.attributes) {
    List* list = std::get_if<List>(&attribute);
    if (list && !list->empty() && random.one_in(8)) random.element(*list) += random.between(-3, 3);
  }
  announce(seed, chain);
  const Outcome odd = run_alone(chain, guard);
  require(odd.code == XLA_FFI_Error_Code_OK || odd.code == XLA_FFI_Error_Code_INVALID_ARGUMENT,
          odd.message);
}

// However the threads share a layer with packed weights, it has the same bits.
void check_shared_layer(Index seed) {
  Random random(seed << 24);
  xdnn::cpu::use_isa(random.element(xdnn::cpu::supported_isas()).name);
  Request layer = random_wide_layer(random, std::max<Index>(kThreadedWork, 2'000'000));
  announce(seed, layer);
  if (const auto layout = plan(layer).packing; layout.width) layer = packed(layer, layout);
  const Outcome alone = run_alone(layer, Guard::kAfter);
  for (const int threads : {2, random.of({3, 4, 7, 16})})
    require_same_bits(run(layer, threads, Timing::kThreads, Guard::kBefore), alone);
}

void check_wrong_calls(Index seed) {
  Random random(~seed);
  xdnn::cpu::use_isa(random.element(xdnn::cpu::supported_isas()).name);
  const Request valid = random_problem(random, kSmallWork);
  for (const auto spoil : {break_call, break_call, disturb_call, disturb_call, disturb_call}) {
    Request request = valid;
    spoil(random, request);
    announce(seed, request);
    const Outcome outcome = run_alone(request, random.of({Guard::kAfter, Guard::kBefore}));
    if (outcome.code == XLA_FFI_Error_Code_INVALID_ARGUMENT) {
      ++tally.refused;
      continue;
    }
    require(spoil == disturb_call, "a wrong call was not refused: " + outcome.message);
    require_right(outcome, expected_results(request));
    ++tally.accepted;
  }
}

// Fails an allocation, or all from one on, later and later until the call needs no more.
void check_failed_allocations(Index seed) {
  Random random(seed << 32);
  xdnn::cpu::use_isa(random.element(xdnn::cpu::supported_isas()).name);
  const Request request = random_problem(random, std::min<Index>(kThreadedWork, 4'000'000));
  announce(seed, request);
  const Outcome right = run_alone(request, Guard::kAfter);
  bool failed = true;
  for (Index successes = 0; failed; successes += random.between(1, 1 + successes / 16)) {
    const Timing timing = random.of({Timing::kThreads, Timing::kInline, Timing::kLate});
    Outcome outcome;
    plan_failures(successes, random.of({1, INT32_MAX}));
    // A new thread has kept no scratch memory.
    std::thread([&] { outcome = run(request, 3, timing, Guard::kAfter); }).join();
    failed = end_failures();
    tally.failed_allocations += failed;
    if (!failed) require_same_bits(outcome, right);
    require(!failed || outcome.code == XLA_FFI_Error_Code_RESOURCE_EXHAUSTED,
            "a failed allocation was not reported: " + outcome.message);
  }
}

// Goes on through the seeds, and runs only what reaches a kernel for the first time.
void reach_all_kinds(Index seed) {
  const Index end = seed + 2'000;
  Index negative = 0;
  std::string missed;
  for (const std::string& kind : all_kinds()) {
    for (Index i = 1; kind.starts_with(kFrozenLayer) && !tally.kinds.contains(kind) && i < 2'000;
         ++i)
      check_frozen_layers(end + i, false);
    while (!tally.kinds.contains(kind) && seed < end) check_problem(seed++, true);
    while (!tally.kinds.contains(kind) && negative > -20'000) check_problem(--negative, true);
    if (!tally.kinds.contains(kind)) missed.append("\n  ").append(kind);
  }
  require(missed.empty(), "no problem reaches" + missed);
  require(tally.open_problems < tally.problems / 10, "the reference leaves too many values open");
}

void report() {
  for (const auto& [isa, kernels] : tally.kernels) {
    std::fprintf(stderr, "%s:", isa.c_str());
    for (const auto& [name, count] : kernels)
      std::fprintf(stderr, " %s (%ld);", name.c_str(), count);
    std::fprintf(stderr, "\n");
  }
  std::fprintf(stderr,
               "passed %ld calls: %ld problems with %ld values (%ld left open), %ld wrong calls "
               "refused, %ld odd ones right, %ld failed allocations reported\n",
               tally.calls, tally.problems, tally.values, tally.open_values, tally.refused,
               tally.accepted, tally.failed_allocations);
}

}  // namespace
}  // namespace checks

int main(int count, char** arguments) {
  using namespace checks;
  const Index cases = count > 1 ? std::atol(arguments[1]) : 0;
  const Index first = count > 2 ? std::atol(arguments[2]) : 0;
  require(cases > 0, "usage: native_checks CASES [FIRST_SEED]");
  for (Index seed = first; seed < first + cases; ++seed) {
    check_problem(seed, false);
    check_wrong_calls(seed);
    if (seed % 4 == 0) check_frozen_layers(seed, seed % 32 == 0);
    if (seed % 4 == 1) check_shared_layer(seed);
    if (seed % 16 == 0) check_failed_allocations(seed);
  }
  if (count == 2) reach_all_kinds(cases);
  report();
}
