#include <filesystem>

#include <dlfcn.h>

#include <widegrad/apps/data/readers/tables.h>
#include <widegrad/core/error.h>

namespace wg::data {

const Tables& load_tables(std::string_view name) {
  static std::string failure;
  static const void* const tables = []() -> const void* {
    // It lies below this library's folder, in a build and wherever an installed tree has moved.
    Dl_info self = {};
    dladdr(&failure, &self);
    const auto path = std::filesystem::path(self.dli_fname).parent_path() / "widegrad/libwidegrad_tables.so";
    void* library = dlopen(path.c_str(), RTLD_NOW);
    const void* found = library != nullptr ? dlsym(library, "widegrad_tables") : nullptr;
    if (found == nullptr) failure = dlerror();
    return found;
  }();
  WG_REQUIRE(tables != nullptr,
             "{}: CSV and Parquet need Apache Arrow, which this build lacks ({}); run `./dev build "
             "-DWIDEGRAD_TABLES=ON`, or convert the file to JSON Lines",
             name, failure);
  return *static_cast<const Tables*>(tables);
}

}  // namespace wg::data
