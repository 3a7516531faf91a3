// ChatFormat: how a model's conversations become text. docs/fine-tuning.md has the rules.
#pragma once

#include <functional>

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/text/turn_format.h>

namespace wg::data {

/// What --chat-format calls the model's own template.
inline constexpr const char* kModelsFormat = "model";

/// A cheap handle, which several threads may use at once. Each call refuses a conversation that the format
/// cannot express, in words that read on from the place of a record.
class ChatFormat {
 public:
  /// What `turns` can express needs no Jinja. Anything else goes to the tokenizer's own template.
  ChatFormat(const Tokenizer& tokenizer, const std::optional<TurnFormat>& turns);

  /// A built-in format's, or "model".
  std::string name() const;
  /// Differs between any two formats that may give other text.
  Json identity() const;
  /// The day that it calls today, as in "26 Jul 2024". Empty if it never says.
  std::string date() const;
  ChatFormat on_day(std::string date) const;

  /// The texts to train on, with the parts to score. The last is the whole conversation. Where that has an
  /// earlier answer otherwise than the model would write it, a text that ends with that answer comes before.
  std::vector<Document> render(const Conversation& conversation) const;
  /// The same in two steps, between which a template works on its own. This one may refuse too.
  std::function<std::vector<Document>()> begin_rendering(const Conversation& conversation) const;
  /// The tokens after which the model writes its next answer.
  std::vector<int32_t> prompt_ids(const Conversation& conversation) const;
  /// Their text. Encoding it would turn a message's own text into the format's marks.
  std::string prompt(std::span<const Message> messages) const;

  /// Whether a text spells a special token that the format writes, and so was formatted by hand.
  bool has_marks(std::string_view text) const;

  // A template has to be run for these two.
  /// The token that ends an answer. Empty if the template has none.
  const std::string& end_of_turn() const;
  /// White space that the format puts before each answer.
  const std::string& answer_start() const;

 private:
  class Parts;

  std::shared_ptr<Parts> parts_;
  std::string date_;
};

/// The format of the tokenizer's own template. Null if it has none.
std::shared_ptr<const ChatFormat> own_chat_format(const Tokenizer& tokenizer);
/// Says that a model has no format, and how to give one.
std::string no_chat_format();

}  // namespace wg::data
