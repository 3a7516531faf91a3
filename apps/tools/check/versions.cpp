#include <fmt/format.h>
#ifndef WG_WITHOUT_GLOO
#include <gloo/config.h>
#endif

#include <widegrad/apps/tools/check/versions.h>
#include <widegrad/config.h>

namespace wg::check {

std::vector<Version> versions() {
  std::vector<Version> all{{"Widegrad", WG_VERSION}};
#if WG_WITH_CUDA
  for (Version& version : detail::cuda_versions()) all.push_back(std::move(version));
#endif
#ifndef WG_WITHOUT_GLOO
  all.emplace_back("Gloo",
                   fmt::format("{}.{}.{}", GLOO_VERSION_MAJOR, GLOO_VERSION_MINOR, GLOO_VERSION_PATCH));
#endif
  return all;
}

}  // namespace wg::check
