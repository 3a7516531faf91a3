// A chat format that is described by the text around each turn, and needs no Jinja. README.md here has the
// keys.
#pragma once

#include <span>

#include <widegrad/apps/text/conversation.h>
#include <widegrad/apps/text/document.h>

namespace wg::data {

struct TurnFormat {
  struct Turn {
    std::string before, after;
    bool trim = false;  ///< Takes the white space off both ends of the content.
  };

  std::string name;
  std::string start;
  std::optional<Turn> system;  ///< None where the model takes no system message.
  Turn user, assistant;
  /// Around an assistant's content, inside its turn. The model writes these itself, so they are scored.
  std::string answer_start, end_of_turn;
  std::optional<std::string> default_system;
  /// Opens the system message at the start of a conversation. It may hold "{date}".
  std::string system_preamble;
  bool system_in_user_turn = false;  ///< The system message goes inside the first user turn.
  bool alternating = false;          ///< User and assistant have to take turns.
  bool thinking = false;             ///< Only the last answer keeps its reasoning, between <think> tags.
  /// What has to be a single token, beside end_of_turn.
  std::vector<std::string> special_tokens;

  /// Refuses an unknown key. "{bos}" and "{eos}" in its texts become `bos` and `eos`.
  static TurnFormat from_json(const Json& json, std::string_view bos, std::string_view eos);
  Json to_json() const;
  bool uses_date() const;

  /// What the format cannot express of a conversation, such as "has a system message". Empty if nothing.
  std::string fault_in(const Conversation& conversation) const;
  // These two need messages without such a fault. `date` is what "{date}" stands for.
  /// As ChatFormat::render().
  std::vector<Document> render(std::span<const Message> messages, std::string_view date) const;
  /// The text after which the model writes its next answer.
  std::string prompt(std::span<const Message> messages, std::string_view date) const;
};

/// `text` without the white space at its ends, as Python's strip() and a template's trim have it.
std::string_view trimmed(std::string_view text);

}  // namespace wg::data
