// widegrad-dry-run: what one training step asks of a GPU, and how long it would take at the roofline.
#include <algorithm>
#include <charconv>
#include <span>
#include <vector>

#include <widegrad/core/error.h>

#include "tests/emu/dry_run/dry_run.h"

namespace wg::emu {
namespace {

constexpr const char* kUsage =
    "usage: widegrad-dry-run [--model PRESET|DIR] [--precision NAME] [--optimizer adamw|muon] [--seq-len T]\n"
    "                        [--batch N] [--micro-batch N] [--recompute [activations]] [--cuda-graph]\n"
    "                        [--autotune] [--lora-rank N] [--zero 1|2|3] [--offload] [--ranks N]\n"
    "                        [--link-gb-per-s N] [--hop-us N]";

DryRunOptions parse_options(std::span<char*> words) {
  DryRunOptions options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string_view flag = words[i];
    const auto text = [&]() -> std::string_view {
      WG_REQUIRE(++i < words.size(), "{} needs a value", flag);
      return words[i];
    };
    const auto number = [&] {
      const std::string_view digits = text();
      int value = 0;
      const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), value).ptr;
      WG_REQUIRE(end == digits.data() + digits.size() && value >= 1 && value <= 1 << 16,
                 "{} needs a whole number from 1 to 65536, got '{}'", flag, digits);
      return value;
    };
    if (flag == "--model") {
      options.model = text();
    } else if (flag == "--precision") {
      options.precision = text();
    } else if (flag == "--seq-len") {
      options.seq_len = number();
    } else if (flag == "--batch") {
      options.batch = number();
    } else if (flag == "--micro-batch") {
      options.micro_batch = number();
    } else if (flag == "--recompute") {
      options.recompute_activations = i + 1 < words.size() && std::string_view(words[i + 1]) == "activations";
      options.recompute = !options.recompute_activations;
      i += options.recompute_activations ? 1 : 0;
    } else if (flag == "--lora-rank") {
      options.lora_rank = number();
    } else if (flag == "--cuda-graph") {
      options.cuda_graph = true;
    } else if (flag == "--autotune") {
      options.autotune = true;
    } else if (flag == "--zero") {
      options.sharding.zero = number();
    } else if (flag == "--offload") {
      options.sharding.offload = true;
    } else if (flag == "--optimizer") {
      const std::string_view name = text();
      WG_REQUIRE(name == "adamw" || name == "muon", "--optimizer is adamw or muon, got '{}'", name);
      options.muon = name == "muon";
    } else if (flag == "--ranks") {
      options.ranks = number();
    } else if (flag == "--link-gb-per-s") {
      options.link_bytes_per_second = 1e9 * number();
    } else if (flag == "--hop-us") {
      options.hop_seconds = 1e-6 * number();
    } else {
      refuse("unknown flag '{}'\n{}", flag, kUsage);
    }
  }
  return options;
}

double in_units(int64_t value, double unit) { return static_cast<double>(value) / unit; }

void print_row(std::string_view name, const WorkCount& count) {
  fmt::print("{:<30}{:>8}{:>12.3f}{:>10.2f}{:>14.3f}\n", name, count.calls, in_units(count.bytes, 1e9),
             in_units(count.flops, 1e12), 1e3 * count.seconds);
}

void print_report(const DryRunOptions& options, const DryRun& run) {
  fmt::print("Dry run of one step: {} ({} parameters), {}, {} x {} tokens, micro-batch {}, rank 0 of {}.\n",
             options.model, run.parameters, options.precision, options.batch, options.seq_len,
             options.micro_batch, options.ranks);
  fmt::print("Nothing ran on a GPU. The counts are the backend's own; every time is an estimate.\n\n");
  fmt::print("{:<30}{:>8}{:>12}{:>10}{:>14}\n", "work", "calls", "GB moved", "TFLOP", "estimated ms");
  std::vector<std::pair<std::string, WorkCount>> rows(run.counters.work.begin(), run.counters.work.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second.seconds; });
  for (const auto& [name, count] : rows) print_row(name, count);
  fmt::print("\n");
  print_row("all GEMMs", run.total(WorkKind::gemm));
  print_row("all attention", run.total(WorkKind::library));
  print_row("all other kernels", run.total(WorkKind::kernel));
  print_row("all copies", run.total(WorkKind::copy));
  print_row("all collectives", run.total(WorkKind::collective));

  const Counters& counters = run.counters;
  fmt::print("\nallocations {}, graph launches {}, host waits {} (and {} with later work queued)\n",
             counters.allocations, counters.graph_launches, counters.host_waits, counters.covered_waits);
  fmt::print("peak memory {:.2f} GiB in tensors, {:.2f} GiB reserved\n", in_units(run.peak_bytes, 1 << 30),
             in_units(run.reserved_bytes, 1 << 30));
  if (run.host_bytes > 0) fmt::print("pinned on the host {:.2f} GiB\n", in_units(run.host_bytes, 1 << 30));
  if (options.ranks > 1) fmt::print("sent by each rank {:.2f} GB\n", in_units(run.sent_bytes, 1e9));
  fmt::print("\nRoofline estimate at {:.0f} TFLOP/s and {:.1f} TB/s", kRooflineFlops / 1e12,
             kRooflineBytes / 1e12);
  if (options.ranks > 1) {
    fmt::print(", with a ring of {:.0f} GB/s and {:.0f} us per hop", options.link_bytes_per_second / 1e9,
               1e6 * options.hop_seconds);
  }
  if (run.host_bytes > 0) fmt::print(", and {:.0f} GB/s to and from the host", kHostLinkBytes / 1e9);
  const double rate = in_units(options.batch * options.seq_len, run.seconds);
  fmt::print(":\n{:.2f} ms per step, {:.0f} tokens/s, {:.0f} per GPU, {:.0f} model TFLOP/s per GPU\n",
             1e3 * run.seconds, rate, rate / options.ranks, run.model_flops / run.seconds / 1e12);
}

}  // namespace
}  // namespace wg::emu

int main(int argc, char** argv) {
  try {
    const wg::emu::DryRunOptions options = wg::emu::parse_options(std::span(argv, argc).subspan(1));
    wg::emu::start_dry_runs();
    wg::emu::print_report(options, wg::emu::dry_run(options));
    return 0;
  } catch (const wg::Error& error) {
    fmt::print(stderr, "widegrad-dry-run: {}\n", error.what());
    return dynamic_cast<const wg::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
