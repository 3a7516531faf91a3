// The architectures of the example programs, whose sources are linked into the tests as they are.
#pragma once

#include <widegrad/nn/architecture.h>

// Each example is compiled behind this header, so that its main() gives way to the test's.
#ifdef WG_EXAMPLE_SOURCE
[[gnu::weak]] int main(int argc, char** argv);
#endif

wg::nn::Architecture modern_architecture();
wg::nn::Architecture experts_architecture();
wg::nn::Architecture hybrid_architecture();

/// A preset of any example.
inline wg::nn::ModelSpec example_preset(std::string_view name) {
  if (wg::nn::find_architecture("modern") == nullptr) {
    wg::nn::register_architecture(modern_architecture());
    wg::nn::register_architecture(experts_architecture());
    wg::nn::register_architecture(hybrid_architecture());
  }
  return wg::nn::ModelSpec::preset(name);
}
