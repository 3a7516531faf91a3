// What a program can add to a run: batch fields, named metrics, a gradient hook and saved buffers.
#include <fstream>

#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>

#include "tests/emu/control.h"
#include "tests/support/ranks.h"
#include "tests/support/testing.h"
#include "tests/train/fixtures.h"

namespace wg::emu {
// Null, except in the emulated tests.
[[gnu::weak]] Counters take_counters();
}  // namespace wg::emu

namespace wg::train {
namespace {

using testing::refuses;

/// Runs `check` alone and on three ranks.
void alone_and_on_ranks(Device device, const std::function<void(const Ranks&)>& check) {
  if (!testing::is_rank()) check(dist::Communicator::alone(device));
  testing::on_ranks(3, device, check);
}

std::filesystem::path folder_for(const Ranks& ranks, std::string_view name) {
  return testing::shared_dir() / fmt::format("{}-{}", name, ranks->size());
}

WG_DEVICE_SUITE(Extras);

TEST_P(Extras, FieldsAndMetricsAreTheSameInAnyLayoutAndUnderAGraph) {
  alone_and_on_ranks(device(), [](const Ranks& ranks) {
    const Tensor x = Tensor::from_vector<float>({1, 2, 3, 4, 5, 6, 7, 8});
    const data::TensorDataset data(x, x, {{"weights", (Variable(x) * 2.0F).value()}});
    // With a batch of 2, one of three ranks has no example.
    for (const auto& [batch_size, micro_batch, graph] :
         {std::tuple{2, 1, true}, {4, 1, false}, {4, 0, true}}) {
      Scaler model;
      const auto loss = [&](const data::Batch& batch) {
        log_metric("weight", sum(Variable(batch.field("weights"))));
        Variable total = recompute([&model, batch] {
          log_metric("twice", model.loss(batch));
          return model.loss(batch);
        });
        log_metric("twice", total);
        return total;
      };
      Options options = plain_sgd(5, batch_size, micro_batch);
      options.schedule.lr = 0x1p-6;
      options.cuda_graph = graph && ranks->device().is_cuda();
      options.folder = folder_for(ranks, fmt::format("{}-{}", batch_size, micro_batch));
      Trainer(model, loss, data, &data, options, ranks).run();
      const std::vector<StepMetrics> steps = read_metrics(options.folder);
      ASSERT_EQ(steps.size(), 5);
      for (const StepMetrics& step : steps) {
        // The gradient is the mean of the step's inputs.
        NamedValues expected = {{"weight", 2 * step.grad_norm}, {"twice", 2 * step.loss}};
        if (step.val_loss) expected.insert({{"val_weight", 9}, {"val_twice", 2 * *step.val_loss}});
        EXPECT_EQ(step.named, expected) << "step " << step.step;
      }
      EXPECT_EQ(steps[4].named.size(), 4);
    }
  });
}

TEST_P(Extras, AMetricMayComeFromSomeStepsAndRanksOnly) {
  testing::on_ranks(2, device(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}, {1}});
    for (const bool watched : {false, true}) {
      Scaler model;
      int step = 0;
      const auto loss = [&](const data::Batch& batch) {
        const Variable one = sum(Variable(batch.inputs));
        if (++step % 2 == 0 && ranks->rank() == 1) log_metric("even", one);
        if (step >= 3 + ranks->rank() && step < 7) log_metric("late", one * float(step));
        return model.loss(batch);
      };
      Options options = plain_sgd(7, 2);
      options.folder = folder_for(ranks, watched ? "watched" : "run");
      if (watched && ranks->rank() == 1) options.on_step = [](const StepMetrics& /*step*/) {};
      Trainer(model, loss, data, nullptr, options, ranks).run();
      std::vector<NamedValues> named;
      for (const StepMetrics& each : read_metrics(options.folder)) named.push_back(each.named);
      const std::vector<NamedValues> expected = {{},
                                                 {{"even", 0.5}},
                                                 {{"late", 1.5}},
                                                 {{"even", 0.5}, {"late", 4}},
                                                 {{"late", 5}},
                                                 {{"even", 0.5}, {"late", 6}},
                                                 {}};
      EXPECT_EQ(named, expected);
    }
    // Rank 1 has no example, and learns of the refusal from rank 0.
    Scaler model;
    const auto clash = [&](const data::Batch& batch) {
      log_metric("lr", model.loss(batch));
      return model.loss(batch);
    };
    EXPECT_TRUE(
        refuses([&] { Trainer(model, clash, data, nullptr, plain_sgd(3, 1), ranks).run(); }, {"'lr'"}));
  });
}

struct Head : nn::Module {
  Variable weight = add_parameter("weight", {8, 8}, nn::Init::normal(1));
};

TEST_P(Extras, LoggingAFusedLossCostsNoProductAndNoWait) {
  const data::TensorDataset data(testing::random_tensor({4, 8}, DType::fp32, {}, 1),
                                 Tensor::zeros({4}, DType::int32));
  const auto take_counters = &emu::take_counters;
  std::vector<int64_t> products;
  for (const bool log : {false, true}) {
    Head model;
    int calls = 0;
    emu::Counters counters;
    const auto loss = [&](const data::Batch& batch) {
      if ((++calls == 6 || calls == 9) && take_counters != nullptr) counters = take_counters();
      Variable entropy = linear_cross_entropy(batch.inputs, model.weight, batch.targets, Reduction::sum);
      if (log) {
        log_metric("entropy", entropy);
        log_metric("twice", entropy * 2.0F);
      }
      return entropy;
    };
    const StepMetrics last =
        Trainer(model, loss, data, nullptr, plain_sgd(9, 4), dist::Communicator::alone(device()))
            .run()
            .value_or(StepMetrics{});
    EXPECT_EQ(last.named,
              (log ? NamedValues{{"entropy", last.loss}, {"twice", 2 * last.loss}} : NamedValues{}));
    EXPECT_EQ(counters.allocations, 0);
    EXPECT_EQ(counters.host_waits, 0);
    products.push_back(0);
    for (const auto& [name, work] : counters.work)
      products.back() += work.kind == emu::WorkKind::gemm ? work.calls : 0;
  }
  EXPECT_EQ(products[1], products[0]);
  EXPECT_EQ(products[0] > 0, take_counters != nullptr && device().is_cuda());
}

TEST_P(Extras, AFusedLossThatNoBackwardPassFillsInIsLoggedToo) {
  const data::TensorDataset data(testing::random_tensor({4, 8}, DType::fp32, {}, 1),
                                 Tensor::zeros({4}, DType::int32));
  Head model;
  const auto loss = [&](const data::Batch& batch) {
    const auto entropy = [&] {
      return linear_cross_entropy(batch.inputs, model.weight, batch.targets, Reduction::sum);
    };
    log_metric("aside", entropy());
    Variable used = entropy();
    log_metric("used", used);
    return used;
  };
  Options options = plain_sgd(4, 4, 3);
  options.cuda_graph = device().is_cuda();
  options.on_step = [](const StepMetrics& step) {
    EXPECT_FLOAT_EQ(step.named.at("aside"), step.loss);
    EXPECT_FLOAT_EQ(step.named.at("used"), step.loss);
  };
  Trainer(model, loss, data, &data, options, dist::Communicator::alone(device())).run();
}

TEST(NamedMetrics, KeepNoGraphAlive) {
  const data::TensorDataset data = losses_of({{1}});
  Scaler model;
  const auto loss = [&](const data::Batch& batch) {
    const int64_t before = memory_stats({}).live_bytes;
    log_metric("aside", sum(exp(model.w * Variable(Tensor::zeros({100'000})))));
    EXPECT_LT(memory_stats({}).live_bytes - before, 100'000);
    return model.loss(batch);
  };
  Trainer(model, loss, data, nullptr, plain_sgd(1, 1)).run();
}

TEST(NamedMetrics, ReachTheLogAndTensorBoard) {
  const data::TensorDataset data = losses_of({{1, 2}});
  const testing::ScratchDir dir;
  Scaler model;
  const auto loss = [&](const data::Batch& batch) {
    log_metric("count", Tensor::full({1, 1}, 5, DType::int64));
    return model.loss(batch);
  };
  Options options = plain_sgd(1, 1);
  options.folder = dir.path();
  options.verbose = options.tensorboard = true;
  const testing::CapturedLog log;
  Trainer(model, loss, data, &data, options).run();
  EXPECT_EQ(log.count(", count 2.5, val_count 2.5"), 1);
  const std::string events = read_file(*std::filesystem::directory_iterator(dir / "tensorboard"));
  EXPECT_NE(events.find("val_count"), std::string::npos);
  EXPECT_EQ(evaluate(model, loss, data, *dist::Communicator::alone()).targets, 2);
}

TEST_P(Extras, RefusesMetricsThatItCannotKeep) {
  const data::TensorDataset data = losses_of({{1}});
  const auto refused = [&](const std::function<void(const Variable&)>& log, const char* reason) {
    Scaler model;
    const auto loss = [&](const data::Batch& batch) {
      log(batch.inputs);
      return model.loss(batch);
    };
    Options options = plain_sgd(3, 1);
    options.cuda_graph = device().is_cuda();
    return refuses(
        [&] { Trainer(model, loss, data, nullptr, options, dist::Communicator::alone(device())).run(); },
        {"log_metric", reason});
  };
  for (const char* name : {"loss", "step", "skipped", "mfu", "val_loss", "val_mine"})
    EXPECT_TRUE(refused([&](const Variable& x) { log_metric(name, sum(x)); }, name));
  for (const char* name : {"", "a\nb", "\xff"})
    EXPECT_TRUE(refused([&](const Variable& x) { log_metric(name, sum(x)); }, "UTF-8"));
  EXPECT_TRUE(refused([](const Variable& x) { log_metric("rows", x); }, "sum()"));
  EXPECT_NO_THROW(log_metric("nobody collects", {}));
  if (device().is_cpu()) return;
  EXPECT_TRUE(refused([](const Variable& /*x*/) { log_metric("host", Tensor::zeros({})); }, "is on cpu"));
  int calls = 0;
  EXPECT_TRUE(refused([&](const Variable& x) { log_metric(std::to_string(++calls), sum(x)); }, "CUDA graph"));
}

/// Parameters for several buckets and shards.
struct Pair : nn::Module {
  Variable wide = add_parameter("wide", {2, 300}, nn::Init::constant(0));
  Variable narrow = add_parameter("narrow", {1}, nn::Init::constant(0));
  Variable unused = add_parameter("unused", {1}, nn::Init::constant(0));
  Variable frozen = add_parameter("frozen", {1}, nn::Init::constant(0));
};

TEST_P(Extras, TheHookSeesAndChangesWholeGradientsInAnyLayout) {
  alone_and_on_ranks(device(), [](const Ranks& ranks) {
    // Small whole numbers, which every recipe sums exactly.
    std::vector<float> inputs(4 * 600);
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = float(i % 7);
    const data::TensorDataset data(Tensor::from_vector(inputs, {4, 2, 300}), Tensor::zeros({4}));
    std::vector<float> mean_input(600);
    for (size_t i = 0; i < inputs.size(); ++i) mean_input[i % 600] += inputs[i] / 4;

    for (const auto& [recipe, micro_batch] : {std::pair{"fp32", 0}, {"bf16-grads", 1}, {"fp16-master", 1}}) {
      Pair model;
      model.frozen.set_requires_grad(false);
      const auto loss = [&](const data::Batch& batch) {
        const Variable x = batch.inputs;
        return sum(x * cast(model.wide, DType::fp32)) +
               sum(cast(model.narrow, DType::fp32)) * float(batch.size());
      };
      Options options = plain_sgd(2, 4, micro_batch);
      options.optimizer = {
          .recipe = optim::parse_recipe(recipe), .bucket_elements = 256, .initial_loss_scale = 64};
      std::vector<int64_t> calls;
      options.on_gradients = [&](int64_t step, const optim::Gradients& gradients) {
        calls.push_back(step);
        EXPECT_EQ(gradients.size(), 3);
        EXPECT_EQ(describe(gradients.at("wide")),
                  describe(Tensor::empty({2, 300}, DType::fp32, ranks->device())));
        EXPECT_EQ(gradients.at("wide").to_vector(), mean_input);
        EXPECT_EQ(gradients.at("narrow").item(), 1);
        EXPECT_EQ(gradients.at("unused").item(), 0);
        if (step == 2) kernels::fill(gradients.at("wide"), ranks->rank());
      };
      const auto last = Trainer(model, loss, data, nullptr, options, ranks).run();
      EXPECT_EQ(calls, (std::vector<int64_t>{1, 2}));
      EXPECT_EQ(last.value_or(StepMetrics{}).grad_norm, 1);
      EXPECT_EQ((model.wide * -8.0F).value().to_vector(), mean_input);
      EXPECT_EQ(model.narrow.item(), -0.25);
    }
  });
}

TEST(GradientHook, IsRefusedWhereItCannotWork) {
  testing::on_ranks(2, Device::cpu(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}});
    Scaler model;
    Options options = plain_sgd(1, 1);
    const auto run = [&] { Trainer(model, model.loss, data, nullptr, options, ranks).run(); };
    const auto write = [&](int64_t /*step*/, const optim::Gradients& /*all*/) {
      kernels::fill(model.w.value(), 0);
    };
    if (ranks->rank() == 0) options.on_gradients = write;
    EXPECT_TRUE(refuses(run, {"same settings", "on_gradients"}));
    options.on_gradients = write;
    EXPECT_TRUE(refuses(run, {"'w' was written"}));
    options.cuda_graph = true;
    EXPECT_TRUE(refuses(run, {"CUDA graph", "on_gradients"}));
  });
}

/// Adds `amount` to a buffer in each forward pass.
struct Counting : Scaler {
  explicit Counting(const std::string& name = "seen", const Shape& shape = {2}, DType dtype = DType::fp32)
      : seen(add_buffer(name, Tensor::zeros(shape, dtype))) {}
  LossFunction counted(float amount) {
    return [this, amount](const data::Batch& batch) {
      kernels::affine_into(seen, seen, 1, amount);
      return loss(batch);
    };
  }
  const Tensor& seen;
  const Tensor& big = add_buffer("big", Tensor::zeros({}, DType::int64));
};

TEST_P(Extras, EveryRankResumesWithTheBuffersOfRankZero) {
  alone_and_on_ranks(device(), [](const Ranks& ranks) {
    const data::TensorDataset data = losses_of({{1}});
    constexpr int64_t kBig = (int64_t{1} << 60) + 1;
    Options options = plain_sgd(4, ranks->size());
    options.folder = folder_for(ranks, "run");
    options.save_every = 1;
    Counting model, resumed, loaded;
    model.big.copy_from(Tensor::from_vector<int64_t>({kBig}));
    Trainer(model, model.counted(float(1 + ranks->rank())), data, nullptr, options, ranks).run();
    EXPECT_EQ(checkpoint_steps(options.folder), (std::vector<int64_t>{4, 3}));
    const Trainer trainer(resumed, resumed.loss, data, nullptr, options, ranks);
    load_buffers(loaded, read_run(options.folder));
    for (const Counting* each : {&resumed, &loaded}) {
      EXPECT_EQ(each->seen.to_vector(), (std::vector<float>{4, 4}));
      EXPECT_EQ(each->big.item<int64_t>(), kBig);
    }
    EXPECT_EQ(optim::load_weights(options.folder).at("big").item<int64_t>(), kBig);
    EXPECT_EQ(optim::load_weights(checkpoint_folder(options.folder, 3)).at("seen").to_vector()[0], 3);
  });
}

TEST(SavedBuffers, OthersAreRefusedAndDamageIsNoticed) {
  const data::TensorDataset data = losses_of({{1}});
  const testing::ScratchDir dir;
  Options options = plain_sgd(3, 1);
  options.folder = dir / "run";
  options.save_every = 1;
  options.keep = 0;
  const auto start = [&](Scaler& model) { return Trainer(model, model.loss, data, nullptr, options); };
  Counting model, renamed("other"), wider("seen", {3}), whole("seen", {2}, DType::int32),
      narrower("seen", {2}, DType::bf16);
  Scaler bare;
  Trainer(model, model.counted(1), data, nullptr, options).run();
  for (Scaler* other : std::vector<Scaler*>{&renamed, &wider, &whole, &bare}) {
    EXPECT_TRUE(refuses([&] { start(*other); }, {"other buffers", "seen was fp32[2]"}));
    EXPECT_TRUE(refuses([&] { load_buffers(*other, read_run(options.folder)); }, {"other buffers"}));
    EXPECT_EQ(other->w.item(), 1);
  }
  load_buffers(narrower, read_run(options.folder));
  EXPECT_EQ(narrower.seen.to_vector(), model.seen.to_vector());

  std::filesystem::remove(checkpoint_folder(options.folder, 3) / kBuffersFile);
  std::fstream(checkpoint_folder(options.folder, 2) / kBuffersFile).seekp(-1, std::ios::end).put('x');
  const testing::CapturedLog log;
  EXPECT_TRUE(refuses([&] { optim::load_weights(checkpoint_folder(options.folder, 3)); }, {kBuffersFile}));
  EXPECT_EQ(read_run(options.folder).manifest.step, 1);
  EXPECT_EQ(start(model).step(), 1);
  EXPECT_EQ(model.seen.to_vector()[0], 1);

  options.folder = dir / "bare";
  start(bare).run();
  const std::filesystem::path folder = checkpoint_folder(options.folder, 3);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 2);
  EXPECT_EQ(read_file(folder / "manifest.json").find("buffers"), std::string::npos);
  EXPECT_TRUE(refuses([&] { start(model); }, {"seen was absent"}));
}

TEST(FindManifest, TakesTheNewestThatCanBeRead) {
  const data::TensorDataset data = losses_of({{1}});
  const testing::ScratchDir dir;
  EXPECT_FALSE(find_manifest(dir.path()));
  Options options = plain_sgd(2, 1);
  options.folder = dir.path();
  options.save_every = 1;
  Scaler model;
  Trainer(model, model.loss, data, nullptr, options).run();
  EXPECT_EQ(find_manifest(dir.path()).value_or(Manifest{}).step, 2);
  write_file(checkpoint_folder(dir.path(), 2) / "manifest.json", "{");
  EXPECT_EQ(find_manifest(dir.path()).value_or(Manifest{}).step, 1);
}

}  // namespace
}  // namespace wg::train
