#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <ostream>
#include <typeinfo>
#include <unordered_set>
#include <utility>

#include <cxxabi.h>

#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/kernels/random.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/module.h>

namespace wg::nn {
namespace {

thread_local ModelOptions current_build_options = {
    .dtype = DType::fp32, .device = Device(), .initialize = true};
std::mutex eval_scope_mutex;

/// The class's name, without its namespaces.
std::string module_type_name(const Module& module) {
  const char* const mangled = typeid(module).name();
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  const std::string name = demangled ? demangled.get() : mangled;
  const size_t scope = name.rfind("::", name.find('<'));
  return scope == std::string::npos ? name : name.substr(scope + 2);
}

Variable parameter_in(const Tensor& value, std::optional<DType> dtype) {
  Variable parameter = Variable::parameter(value);
  parameter.keep_dtype(dtype);
  return parameter;
}

}  // namespace

const ModelOptions& build_options() { return current_build_options; }

BuildScope::BuildScope(const ModelOptions& options) : previous_(current_build_options) {
  WG_REQUIRE(is_float(options.dtype), "parameters are fp32, bf16 or fp16, got {}", options.dtype);
  current_build_options = {.dtype = options.dtype,
                           .device = options.device,
                           .initialize = options.initialize,
                           .lazy = options.lazy.has_value() ? options.lazy : previous_.lazy};
}

BuildScope::~BuildScope() { current_build_options = previous_; }

void Module::collect_parameters(const std::string& prefix, std::vector<NamedParameter>& all) const {
  for (const auto& [name, variable] : parameters_) all.push_back({prefix + name, variable});
  for (const auto& [name, child] : children_) child->collect_parameters(prefix + name + ".", all);
}

std::vector<NamedParameter> Module::parameters() const {
  std::vector<NamedParameter> all, distinct;
  collect_parameters("", all);
  std::unordered_set<const void*> seen;
  for (NamedParameter& next : all) {
    if (seen.insert(wg::detail::identity_of(next.variable)).second) distinct.push_back(std::move(next));
  }
  return distinct;
}

const Module::Child* Module::child_at(std::string_view path) const {
  for (size_t end = 0; end != path.npos;) {
    end = path.find('.', end + 1);
    const auto found = child_places_.find(path.substr(0, end));
    if (found != child_places_.end()) return &children_[found->second];
  }
  return nullptr;
}

Variable Module::parameter(std::string_view name) const {
  std::string_view rest = name;
  for (const Module* module = this;;) {
    for (const NamedParameter& own : module->parameters_) {
      if (own.name == rest) return own.variable;
    }
    const Child* const child = module->child_at(rest);
    if (child == nullptr || child->name == rest) break;
    rest.remove_prefix(child->name.size() + 1);
    module = child->module.get();
  }
  refuse("{} has no parameter '{}'; print it to see the names", module_type_name(*this), name);
}

Variable Module::find_parameter(const std::function<bool(const Variable&)>& test) const {
  for (const NamedParameter& own : parameters_) {
    if (test(own.variable)) return own.variable;
  }
  for (const Child& child : children_) {
    if (Variable found = child.module->find_parameter(test); found.defined()) return found;
  }
  return {};
}

int64_t Module::parameter_count() const {
  int64_t count = 0;
  for (const NamedParameter& each : parameters()) count += each.variable.numel();
  return count;
}

std::vector<NamedBuffer> Module::buffers(BufferKind kind) const {
  std::vector<NamedBuffer> all;
  std::ranges::copy_if(buffers_, std::back_inserter(all),
                       [&](const Buffer& each) { return each.kind == kind; });
  for (const auto& [prefix, child] : children_) {
    for (const auto& [name, value] : child->buffers(kind))
      all.push_back({name.empty() ? prefix : fmt::format("{}.{}", prefix, name), value});
  }
  return all;
}

std::vector<std::pair<std::string, Module*>> Module::modules() const {
  std::vector<std::pair<std::string, Module*>> all;
  for (const auto& [prefix, child] : children_) {
    all.emplace_back(prefix, child.get());
    for (const auto& [name, module] : child->modules())
      all.emplace_back(fmt::format("{}.{}", prefix, name), module);
  }
  return all;
}

void Module::train(bool on) {
  training_ = on;
  for (const Child& child : children_) child.module->train(on);
}

void Module::to(Device device) {
  for (const auto& [name, variable] : parameters_) {
    variable.zero_grad();
    if (variable.device() != device) variable.set_value(variable.value().to(device));
  }
  for (NamedBuffer& buffer : buffers_) buffer.value = buffer.value.to(device);
  for (const Child& child : children_) child.module->to(device);
}

void Module::to(DType dtype) {
  WG_REQUIRE(is_float(dtype), "parameters are fp32, bf16 or fp16, got {}", dtype);
  for (const auto& [name, variable] : parameters()) {
    variable.zero_grad();
    const DType own = variable.kept_dtype().value_or(dtype);
    if (variable.dtype() != own) variable.set_value(kernels::cast(variable.value(), own));
  }
}

void Module::zero_grad() const {
  for (const NamedParameter& each : parameters_) each.variable.zero_grad();
  for (const Child& child : children_) child.module->zero_grad();
}

void Module::require_free_name(const std::string& name) const {
  WG_REQUIRE(!name.empty(), "{}: a parameter, buffer or child needs a name", module_type_name(*this));
  // "a" beside "a.b" could give two parameters the same path.
  const auto clashes = [&](const auto& other) {
    return (name + ".").starts_with(other.name + ".") || other.name.starts_with(name + ".");
  };
  const auto below = child_places_.lower_bound(name + ".");
  const bool is_childs =
      child_at(name) != nullptr || (below != child_places_.end() && below->first.starts_with(name + "."));
  WG_REQUIRE(
      !is_childs && std::ranges::none_of(parameters_, clashes) && std::ranges::none_of(buffers_, clashes),
      "{}: the name '{}' is taken by another parameter, buffer or child", module_type_name(*this), name);
}

Variable Module::add_parameter(std::string name, const Shape& shape, Init init, std::optional<DType> dtype) {
  WG_REQUIRE(init.stddev >= 0, "{}: '{}' needs a standard deviation of 0 or more, got {}",
             module_type_name(*this), name, init.stddev);
  const ModelOptions& options = build_options();
  const Tensor value = options.lazy.value_or(false) && !shapes_only()
                           ? kernels::lazy(shape, dtype.value_or(options.dtype), options.device, {})
                           : Tensor::empty(shape, dtype.value_or(options.dtype), options.device);
  // Drawn either way, so that what is built next does not depend on `initialize`.
  const RandomKey key = init.stddev > 0 ? next_random_key() : RandomKey();
  if (options.initialize) {
    kernels::assign(value, [key, init](const Tensor& out, int64_t first) {
      if (init.stddev == 0) return kernels::fill(out, init.mean);
      kernels::fill_normal_from(first, out, key, init.mean, init.stddev);
    });
  }
  return tie_parameter(std::move(name), parameter_in(value, dtype));
}

Variable Module::add_parameter(std::string name, const Tensor& value, std::optional<DType> dtype) {
  WG_REQUIRE(value.defined(), "{}: the value of '{}' is undefined", module_type_name(*this), name);
  const Tensor copy =
      Tensor::empty(value.shape(), dtype.value_or(build_options().dtype), build_options().device);
  kernels::copy_into(copy, value.to(copy.device()));
  return tie_parameter(std::move(name), parameter_in(copy, dtype));
}

Variable Module::tie_parameter(std::string name, const Variable& parameter) {
  require_free_name(name);
  WG_REQUIRE(parameter.defined() && parameter.is_leaf(),
             "{}: '{}' can be tied only to a parameter itself; take views of it in forward()",
             module_type_name(*this), name);
  parameters_.push_back({std::move(name), parameter});
  return parameter;
}

const Tensor& Module::add_buffer(const Tensor& value) {
  WG_REQUIRE(value.defined(), "{}: a buffer is undefined", module_type_name(*this));
  return buffers_.emplace_back(Buffer{{"", value.to(build_options().device)}, BufferKind::unsaved}).value;
}

const Tensor& Module::add_buffer(std::string name, const Tensor& value) {
  require_free_name(name);
  WG_REQUIRE(value.defined(), "{}: the value of '{}' is undefined", module_type_name(*this), name);
  const Tensor copy = kernels::clone(value.to(build_options().device));
  return buffers_.emplace_back(Buffer{{std::move(name), copy}, BufferKind::saved}).value;
}

void Module::add_child(std::string name, std::unique_ptr<Module> module) {
  require_free_name(name);
  WG_REQUIRE(module != nullptr, "{}: the child '{}' is null", module_type_name(*this), name);
  child_places_.emplace(name, children_.size());
  children_.push_back({std::move(name), std::move(module)});
}

void Module::print(std::string& out, int depth) const {
  out += module_type_name(*this);
  if (const std::string settings = details(); !settings.empty()) out += " (" + settings + ")";
  for (const auto& [name, variable] : parameters_) {
    out += fmt::format(" {}={}{}", name, variable.dtype(), variable.shape());
  }
  for (const Buffer& each : buffers_) {
    if (!each.name.empty()) out += fmt::format(" {}={}{}", each.name, each.value.dtype(), each.value.shape());
  }
  for (const auto& [name, child] : children_) {
    out += fmt::format("\n{:{}}{}: ", "", 2 * (depth + 1), name);
    child->print(out, depth + 1);
  }
}

std::string to_string(const Module& module) {
  std::string out;
  module.print(out, 0);
  return fmt::format("{}\n{} parameters", out, module.parameter_count());
}

std::ostream& operator<<(std::ostream& out, const Module& module) { return out << to_string(module); }

Variable Layer::operator()(const Variable& x) {
  const wg::detail::ReportScope reports(detail::reports_within(*this));
  return forward(x);
}

// A mode is written only when it changes, because other threads in such scopes are reading it.
EvalScope::EvalScope(Module& module) : modules_{&module} {
  const std::lock_guard lock(eval_scope_mutex);
  for (size_t i = 0; i < modules_.size(); ++i) {
    Module& next = *modules_[i];
    next.earlier_modes_.push_back(next.training_);
    if (next.training_) next.training_ = false;
    for (const Module::Child& child : next.children()) modules_.push_back(child.module.get());
  }
}

EvalScope::~EvalScope() {
  const std::lock_guard lock(eval_scope_mutex);
  for (Module* module : modules_) {
    if (module->training_ != module->earlier_modes_.back()) module->training_ = module->earlier_modes_.back();
    module->earlier_modes_.pop_back();
  }
}

}  // namespace wg::nn
