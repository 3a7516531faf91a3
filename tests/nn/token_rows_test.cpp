// Single rows of the embedding and the head under LoRA, against the model that has them in its tables.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/peft.h>
#include <widegrad/nn/vocabulary.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

const std::vector<int32_t> kRowIds = {64, 3};

nn::Adapter add_random_rows(nn::Module& model, const nn::ModelSpec& spec) {
  nn::Adapter adapter{{.rank = 2}};
  for (const std::string& table : nn::token_tables(spec)) adapter.config.rows[table] = kRowIds;
  nn::add_lora(model, adapter.config, nn::peft_sites(spec));
  for (const auto& [name, variable] : model.parameters()) {
    if (!variable.requires_grad()) continue;
    kernels::fill_normal(variable.value(), RandomKey(7).fork(name), 0, 0.2F);
    adapter.weights[name] = variable.value();
  }
  return adapter;
}

/// Gives `model` the adapter's pairs as they are, and its rows inside tables that train in full. Merged pairs
/// would round in another order, which the backward pass magnifies.
void add_rows_to_tables(nn::Module& model, nn::Adapter adapter, const nn::ModelSpec& spec) {
  for (const auto& [table, ids] : adapter.config.rows) {
    const Tensor rows = adapter.weights.extract(nn::TokenRows::parameter_for(table)).mapped();
    for (int64_t i = 0; i < std::ssize(ids); ++i)
      kernels::copy_into(model.parameter(table).value().select(0, ids[i]), rows.select(0, i));
  }
  nn::add_lora(model, {.rank = adapter.config.rank, .trained = nn::token_tables(spec)}, nn::peft_sites(spec));
  nn::load_adapter(model, adapter);
}

WG_DEVICE_SUITE(TokenRows);

TEST_P(TokenRows, ComputeAndLearnAsThoseOfTheWholeTablesDo) {
  const Tensor tokens = Tensor::from_vector<int32_t>({3, 7, 64, 3, 1, 64}, {2, 3}, DType::int32, device()),
               targets =
                   Tensor::from_vector<int32_t>({7, 64, -100, 3, 64, 2}, {2, 3}, DType::int32, device());
  nn::GptConfig untied = tiny_llama();
  untied.tie_embeddings = false;
  for (const nn::GptConfig& config : {tiny_gpt2(), untied}) {
    nn::Gpt model = random_gpt(config, {.device = device()}),
            merged = random_gpt(config, {.device = device()}),
            whole = random_gpt(config, {.device = device()});
    const Tensor of_base = model(tokens).value();
    const nn::Adapter adapter = add_random_rows(model, config);
    nn::merge_adapter(merged, adapter, nn::peft_sites(config));
    add_rows_to_tables(whole, adapter, config);
    EXPECT_LE(relative_error(model(tokens).value(), merged(tokens).value()), 1e-5);
    EXPECT_LE(relative_error(model.next_logits(tokens), merged.next_logits(tokens)), 1e-5);
    EXPECT_LE(relative_error(model.head().weight().value(), merged.head().weight().value()), 1e-6);
    for (nn::Gpt* each : {&model, &whole}) each->loss(tokens, targets).backward();
    const Tensor ids = Tensor::from_vector(kRowIds).to(device());
    for (const std::string& table : nn::token_tables(config)) {
      EXPECT_FALSE(model.parameter(table).grad().defined());
      EXPECT_LE(relative_error(model.parameter(nn::TokenRows::parameter_for(table)).grad(),
                               index_select(whole.parameter(table).grad(), 0, ids).value()),
                1e-5)
          << table;
    }
    const nn::WithoutAdapter base(model);
    EXPECT_LE(relative_error(model(tokens).value(), of_base), 1e-6);
  }
}

TEST_P(TokenRows, GetAnFp32GradientInBf16) {
  const Tensor tokens = random_tokens({4, 16}, device(), 1),
               targets = Tensor::full({4, 16}, 64, DType::int32, device());
  nn::Gpt wide = random_gpt(tiny_gpt2(), {.device = device()}),
          narrow = random_gpt(tiny_gpt2(), {.device = device()});
  for (nn::Gpt* each : {&wide, &narrow}) add_random_rows(*each, tiny_gpt2());
  narrow.to(DType::bf16);
  for (nn::Gpt* each : {&wide, &narrow}) each->loss(tokens, targets).backward();
  const Tensor got = narrow.parameter("token_embedding.token_rows.weight").grad();
  EXPECT_LE(relative_error(got, wide.parameter("token_embedding.token_rows.weight").grad()), 0.03);
  EXPECT_GT(relative_error(kernels::cast(got, DType::bf16), got), 1e-4);
}

TEST(TokenRowsInFiles, ComeBackFromPeftsFolderWithAnyNewIds) {
  const ScratchDir dir;
  nn::Gpt model = random_gpt(tiny_gpt2());
  const nn::Adapter adapter = add_random_rows(model, tiny_gpt2());
  nn::write_peft_folder(adapter, tiny_gpt2(), dir.path());
  const nn::PeftFolder read =
      nn::read_peft_folder(dir.path(), nn::ModelSpec(tiny_gpt2()).with("vocab_size", 63));
  EXPECT_EQ(read.vocab_size, 65);
  EXPECT_EQ(read.adapter.config.rows, adapter.config.rows);
  for (const auto& [name, values] : adapter.weights)
    EXPECT_EQ(read.adapter.weights.at(name).to_vector(), values.to_vector());
}

}  // namespace
}  // namespace wg::testing
