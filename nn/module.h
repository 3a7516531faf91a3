// Module: a tree of named parameters, from which layers and models derive.
//
//   class Gated : public nn::Layer {
//    public:
//     explicit Gated(int64_t width)
//         : project_(add_module<nn::Linear>("project", width, width)),
//           gate_(add_parameter("gate", {width}, nn::Init::constant(0))) {}
//     Variable forward(const Variable& x) override { return project_(x) * sigmoid(gate_); }
//
//    private:
//     nn::Linear& project_;
//     Variable gate_;
//   };
#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <widegrad/autograd/variable.h>

namespace wg::nn {

/// A parameter's first values. Random ones come from this thread's sequence: see manual_seed().
struct Init {
  float mean = 0;
  float stddev = 0;

  static Init constant(float value) { return {value, 0}; }
  static Init normal(float stddev) { return {0, stddev}; }
};

class AttentionLayer;
class Layer;
struct GptConfig;
struct ModelOptions;

/// The options of this thread's innermost BuildScope.
const ModelOptions& build_options();

/// How to build and run a model. Unlike its config, none of this is stored with the weights.
struct ModelOptions {
  // How new parameters are made. Layers never see these, so they need no code for dtypes or devices.
  DType dtype = build_options().dtype;  ///< For training, leave it: the optimizer converts to its recipe.
  Device device = build_options().device;
  bool initialize =
      build_options().initialize;  ///< False leaves unset the values that are about to be loaded.

  float dropout =
      0;  ///< Where the architecture sees fit: in a Gpt, on the embeddings and each residual branch.
  // As in LanguageModel's setters.
  bool recompute = false;
  bool recompute_activations = false;

  /// Parameters from an Init take no memory until something reads or writes them, and load_weights() and
  /// Hugging Face's files count as neither. An optimizer then has each rank make or read its own shard and
  /// check another, so every rank needs the same seed. Left out, it is as in the scope in which the model is
  /// built.
  std::optional<bool> lazy = {};

  /// Your own layers in place of a Gpt's standard ones. Each is called with the resolved config and the
  /// block's index, and may return null for the standard layer. An MLP treats each position on its own.
  std::function<std::unique_ptr<AttentionLayer>(const GptConfig&, int64_t)> make_attention = {};
  std::function<std::unique_ptr<Layer>(const GptConfig&, int64_t)> make_mlp = {};
};

/// Applies `dtype`, `device`, `initialize` and `lazy` to the modules that this thread constructs within the
/// scope.
class [[nodiscard]] BuildScope : wg::detail::Scoped {
 public:
  explicit BuildScope(const ModelOptions& options);
  ~BuildScope();

 private:
  ModelOptions previous_;
};

/// A BuildScope that changes only ModelOptions::lazy.
struct [[nodiscard]] LazyWeights : BuildScope {
  explicit LazyWeights(bool on = true) : BuildScope({.lazy = on}) {}
};

enum class BufferKind : uint8_t { saved, unsaved, step_sum };

/// A buffer with its dotted path in a model. Only a saved one has a name of its own at the end of that.
struct NamedBuffer {
  std::string name;
  Tensor value;
};

class Linear;
class Module;

namespace detail {
/// optim::after_step(), once the step sums are those of all ranks.
std::map<std::string, Tensor> call_after_step(Module& model);
}  // namespace detail

/// A module owns its children, which keep their address when it is moved. A subclass holds the references and
/// variables that the add_ functions return; a layer that is a plain member is no child, and is not trained.
/// It reads a parameter's tensor anew in each forward pass, because optimizers and to() swap it.
class Module {
 public:
  struct Child {
    std::string name;
    std::unique_ptr<Module> module;
  };

  Module() = default;
  Module(Module&&) = default;
  virtual ~Module() = default;

  /// This module's parameters, then each child's, with dotted names. A tied one appears once, under its first
  /// name.
  std::vector<NamedParameter> parameters() const;
  /// The parameter with this dotted name. A tied one answers to each of its names.
  Variable parameter(std::string_view name) const;
  /// The first of parameters() that passes `test`, or an undefined variable.
  Variable find_parameter(const std::function<bool(const Variable&)>& test) const;
  /// The number of elements in parameters().
  int64_t parameter_count() const;
  /// This module's buffers of a kind, then each child's.
  std::vector<NamedBuffer> buffers(BufferKind kind = BufferKind::saved) const;
  const std::vector<Child>& children() const { return children_; }
  /// Every module below this one with its dotted name, each before its own children.
  std::vector<std::pair<std::string, Module*>> modules() const;

  /// Modules start in training mode, in which dropout is on.
  bool is_training() const { return training_; }
  void train(bool on = true);
  void eval() { train(false); }

  /// Moves or converts the parameters and forgets their gradients. Do it before making an optimizer. One
  /// with a kept_dtype() gets that.
  void to(Device device);
  void to(DType dtype);
  void zero_grad() const;

  /// The place to change a buffer. In training mode it is called once a step, on every rank, after the update
  /// and before any checkpoint, with the step sums complete. It may log_metric(). See optim::after_step().
  virtual void after_step() {}
  /// Here and below.
  void clear_step_sums();

  /// Settings to print after the type's name.
  virtual std::string details() const { return {}; }

 protected:
  /// A new parameter with an fp32 gradient, made as build_options() says. With `dtype`, it has that one under
  /// every recipe, as the rate of a recurrence's decay needs fp32.
  Variable add_parameter(std::string name, const Shape& shape, Init init, std::optional<DType> dtype = {});
  /// The same from a copy of `value`.
  Variable add_parameter(std::string name, const Tensor& value, std::optional<DType> dtype = {});
  /// Gives another module's parameter a name here too.
  Variable tie_parameter(std::string name, const Variable& parameter);
  /// A constant, such as a mask, that follows the module's device. It keeps its dtype and is not saved.
  const Tensor& add_buffer(const Tensor& value);
  /// A copy of `value` that is also saved and loaded with the weights: state that is not trained, such as a
  /// running mean. Write to it in place, in after_step(). With several ranks, it is rank 0's that is saved.
  const Tensor& add_buffer(std::string name, const Tensor& value);
  /// An fp32 tensor in which after_step() finds the sum of all that add_to() was given in the step, over its
  /// micro-batches and ranks.
  const Tensor& add_step_sum(const Shape& shape);
  /// Does nothing in validation, in generation, or when a block is recomputed.
  void add_to(const Tensor& step_sum, const Variable& x);

  /// Constructs a child.
  template <class T, class... Args>
  T& add_module(const std::string& name, Args&&... args) {
    return adopt_module(name, std::make_unique<T>(std::forward<Args>(args)...));
  }
  /// The same with the child's Options in braces, as in add_module<Linear>("a", 4, 4, {.bias = false}).
  template <class T, class A>
  T& add_module(const std::string& name, A&& a, const typename T::Options& options) {
    return adopt_module(name, std::make_unique<T>(std::forward<A>(a), options));
  }
  template <class T, class A, class B>
  T& add_module(const std::string& name, A&& a, B&& b, const typename T::Options& options) {
    return adopt_module(name, std::make_unique<T>(std::forward<A>(a), std::forward<B>(b), options));
  }
  /// Takes over a child that was constructed elsewhere.
  template <class T>
  T& adopt_module(const std::string& name, std::unique_ptr<T> module) {
    T* const child = module.get();
    add_child(name, std::move(module));
    return *child;
  }

 private:
  struct Buffer : NamedBuffer {
    BufferKind kind;
  };

  friend class EvalScope;
  friend void replace_linears(
      Module&, const std::function<std::unique_ptr<Linear>(const std::string&, const Linear&)>&);
  friend std::string to_string(const Module& module);
  friend std::map<std::string, Tensor> detail::call_after_step(Module& model);
  /// after_step(), which is undone if a step sum is not finite.
  void end_step();
  void add_child(std::string name, std::unique_ptr<Module> module);
  void require_free_name(const std::string& name) const;
  /// The child whose name is `path`, or the start of it up to a dot. Null if there is none.
  const Child* child_at(std::string_view path) const;
  void collect_parameters(const std::string& prefix, std::vector<NamedParameter>& all) const;
  void print(std::string& out, int depth) const;

  std::vector<NamedParameter> parameters_;
  std::vector<Child> children_;
  std::map<std::string, size_t, std::less<>> child_places_;  // in children_, by name
  std::list<Buffer> buffers_;
  std::optional<WriteWatch> summed_since_;  // of a parameter, from the step's first add_to() on
  bool training_ = true;
  std::vector<bool> earlier_modes_;  // one for each EvalScope that is open
};

/// A module with one input and one result.
class Layer : public Module {
 public:
  virtual Variable forward(const Variable& x) = 0;
  Variable operator()(const Variable& x);
};

/// Puts a module in evaluation mode for a scope, and then each of its parts back in the mode it had. Scopes
/// on several threads may overlap: the last to end restores the modes.
class [[nodiscard]] EvalScope : wg::detail::Scoped {
 public:
  explicit EvalScope(Module& module);
  ~EvalScope();

 private:
  std::vector<Module*> modules_;
};

/// Writes parameters() and buffers() as a safetensors file, which appears whole or not at all.
void save_weights(const Module& module, const std::filesystem::path& file);

/// Writes such a file's values into them in place, converting any float dtype. Names and shapes
/// have to match exactly; if they do not, nothing is changed.
void load_weights(Module& module, const std::filesystem::path& file);

/// The tree, one module to a line.
std::string to_string(const Module& module);
std::ostream& operator<<(std::ostream& out, const Module& module);

}  // namespace wg::nn
