// widegrad verify
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>

namespace wg::cli {

int run_verify(Flags& flags) {
  JobFlags shared(flags);
  bool json = false;
  shared.add_model(/*required=*/true);
  shared.add_device();
  flags.add("--json", json, "Print the checks as JSON");
  shared.parse({"widegrad verify --model llama-tiny", "widegrad verify --model runs/book --json"});

  const nn::Verification result = shared.job.verify();
  print(json ? to_json(result) + "\n" : to_string(result));
  return result ? 0 : 1;
}

}  // namespace wg::cli
