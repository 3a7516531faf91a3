// Distillation: a new `tiny` model learns a trained one's distribution over each next token. The student
// takes the teacher's tokenizer, and its run is an ordinary one, which `widegrad sample` and `export` read.
#include <iostream>

#include <widegrad/widegrad.h>

using namespace wg;

/// The Kullback-Leibler divergence from the teacher, summed over the targets that count.
train::Objective distillation(nn::LanguageModel& student, const train::Companions& companions) {
  return {.sum = [&student, &teacher = *companions[0]](const data::Batch& batch) {
    const Variable wanted = log_softmax(cast(teacher(batch.inputs), DType::fp32));
    const Variable got = log_softmax(cast(student(batch.inputs), DType::fp32));
    return sum(where(ge(batch.targets, 0), sum(exp(wanted) * (wanted - got), 2), 0));
  }};
}

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: distill TEACHER DATA RUN\n";
    return 2;
  }
  const train::Job job{.model = "tiny",
                       .data = {argv[2]},
                       .out = argv[3],
                       .companions = {argv[1]},
                       .objective = distillation,
                       .steps = 200};
  const train::TrainResult result = job.train();
  if (result.first_rank && result.last)
    fmt::print("step {}: {:.4f} nats from the teacher\n", result.step, result.last->loss);
  return 0;
} catch (const std::exception& error) {
  logging::error("{}", error.what());
  return 1;
}
