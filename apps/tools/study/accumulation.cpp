// Measures four ways to sum gradients over micro-batches.
#include <bit>
#include <cmath>

#include <widegrad/apps/data/mixed_dataset.h>
#include <widegrad/apps/tools/study/study.h>
#include <widegrad/apps/train/objective.h>
#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/peft.h>

namespace wg::study {
namespace {

using Parameters = std::vector<Variable>;

/// The gradients of all parameters, end to end.
std::vector<double> flat_gradient(const Parameters& parameters) {
  std::vector<double> flat;
  for (const Variable& parameter : parameters) {
    const Tensor gradient = parameter.grad();
    const auto values =
        gradient.defined() ? gradient.to_vector<double>() : std::vector<double>(parameter.numel());
    flat.insert(flat.end(), values.begin(), values.end());
  }
  return flat;
}

double distance_from(const std::vector<double>& reference, const std::vector<double>& values) {
  double difference = 0, norm = 0;
  for (size_t i = 0; i < reference.size(); ++i) {
    difference += (values[i] - reference[i]) * (values[i] - reference[i]);
    norm += reference[i] * reference[i];
  }
  return std::sqrt(difference / norm);
}

/// Something with bf16 parameters that can run the backward pass of a numbered micro-batch.
struct Subject {
  Parameters parameters;
  std::function<void(int64_t)> backward;
};

/// `exact` gives the reference gradient of one micro-batch.
std::vector<AccumulationError> measure_accumulation(const std::function<Subject(bool fp8)>& make,
                                                    const std::function<std::vector<double>(int64_t)>& exact,
                                                    int64_t depth) {
  const Subject narrow = make(false), rounded = make(false), direct = make(false), fp8 = make(true);
  for (const Subject* subject : {&narrow, &rounded}) {
    for (const Variable& parameter : subject->parameters) parameter.set_grad_dtype(DType::bf16);
  }
  std::vector<double> reference, main_grad;
  std::vector<AccumulationError> errors;
  for (int64_t count = 1; count <= depth; ++count) {
    for (const Variable& parameter : rounded.parameters) parameter.zero_grad();
    for (const Subject* subject : {&narrow, &rounded, &direct, &fp8}) subject->backward(count - 1);
    const std::vector<double> term = exact(count - 1), rounded_term = flat_gradient(rounded.parameters);
    reference.resize(term.size());
    main_grad.resize(term.size());
    for (size_t i = 0; i < term.size(); ++i) {
      reference[i] += term[i];
      main_grad[i] =
          static_cast<float>(main_grad[i] + rounded_term[i]);  // an fp32 buffer beside the bf16 one
    }
    if (!std::has_single_bit(static_cast<uint64_t>(count)) && count != depth) continue;
    errors.push_back(
        {count, distance_from(reference, flat_gradient(narrow.parameters)),
         distance_from(reference, main_grad), distance_from(reference, flat_gradient(direct.parameters)),
         fp8.parameters.empty() ? NAN : distance_from(reference, flat_gradient(fp8.parameters))});
  }
  return errors;
}

std::unique_ptr<nn::LanguageModel> copy_with_bf16_weights(const Options& options,
                                                          const nn::LanguageModel& source, DType dtype) {
  auto copy = options.model.build({.dtype = dtype, .device = source.device()});
  if (options.lora) nn::add_lora(*copy, *options.lora, nn::peft_sites(options.model));
  copy->to(dtype);
  const std::vector<nn::NamedBuffer> buffers = source.buffers(), own = copy->buffers();
  for (size_t i = 0; i < buffers.size(); ++i) kernels::copy_into(own[i].value, buffers[i].value);
  for (const auto& [name, parameter] : source.parameters()) {
    kernels::copy_into(copy->parameter(name).value(), kernels::cast(parameter.value(), DType::bf16));
    copy->parameter(name).set_requires_grad(parameter.requires_grad());
  }
  return copy;
}

}  // namespace

std::vector<AccumulationError> layer_accumulation_errors(const Options& options) {
  constexpr int64_t kRows = 64, kWidth = 64;
  const auto inputs = [&](int64_t index) {
    const RandomScope scope({.seed = options.seed, .step = index});
    const Tensor x = randn({kRows, kWidth}, DType::bf16, options.device);
    return std::pair(x, randn({kRows, kWidth}, DType::bf16, options.device));
  };
  const auto make = [&](bool fp8) {
    const Variable weight = Variable::parameter(Tensor::zeros({kWidth, kWidth}, DType::bf16, options.device));
    return Subject{{weight}, [=, kept = std::make_shared<Fp8Weight>()](int64_t index) {
                     const auto [x, dy] = inputs(index);
                     (fp8 ? fp8_linear(x, weight, {}, *kept) : linear(x, weight)).backward(dy);
                   }};
  };
  const auto exact = [&](int64_t index) {
    const auto [x, dy] = inputs(index);
    const std::vector<double> left = dy.to_vector<double>(), right = x.to_vector<double>();
    std::vector<double> product(kWidth * kWidth);
    for (int64_t row = 0; row < kRows; ++row) {
      for (int64_t i = 0; i < kWidth * kWidth; ++i) {
        product[i] += left[row * kWidth + i / kWidth] * right[row * kWidth + i % kWidth];
      }
    }
    return product;
  };
  return measure_accumulation(make, exact, options.depth);
}

std::vector<AccumulationError> model_accumulation_errors(const nn::LanguageModel& trained,
                                                         const data::Dataset& data, const Options& options) {
  // An example whose targets are all masked has no gradient to be wrong about.
  std::vector<int64_t> examples;
  for (int64_t place = 0; std::ssize(examples) < options.depth; ++place) {
    WG_REQUIRE(place < data.size() || !examples.empty(), "study: every target is masked");
    const int64_t example = data::examples_at(data, options.seed + 1, place, 1)[0];
    if (data.target_count(example) > 0) examples.push_back(example);
  }
  const auto make = [&](DType dtype, bool fp8) {
    if (fp8 && !kernels::has_fp8(options.device)) return Subject{{}, [](int64_t /*index*/) {}};
    const std::shared_ptr<nn::LanguageModel> model = copy_with_bf16_weights(options, trained, dtype);
    nn::use_fp8(*model, fp8);
    Subject subject{{}, [model, &data, &examples](int64_t index) {
                      const RandomScope same_masks({.step = index});
                      const data::Batch batch =
                          data::read_batch(data, std::span(examples).subspan(index, 1), model->device());
                      (train::token_loss(*model)(batch) / float(batch.targets.numel())).backward();
                    }};
    for (const auto& [name, parameter] : model->parameters()) {
      if (parameter.requires_grad()) subject.parameters.push_back(parameter);
    }
    return subject;
  };
  const Subject wide = make(DType::fp32, false);
  const auto exact = [&](int64_t index) {
    for (const Variable& parameter : wide.parameters) parameter.zero_grad();
    wide.backward(index);
    return flat_gradient(wide.parameters);
  };
  return measure_accumulation([&](bool fp8) { return make(DType::bf16, fp8); }, exact, options.depth);
}

}  // namespace wg::study
