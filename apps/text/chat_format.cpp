#include <ctime>

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include <widegrad/apps/text/built_in_formats.h>
#include <widegrad/apps/text/chat_format.h>
#include <widegrad/apps/text/jinja_process.h>
#include <widegrad/apps/text/marks.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

/// The variables that transformers gives a template, such as bos_token.
Json named_tokens(const Tokenizer& tokenizer) {
  const Json config = parse_file(tokenizer.files(), kTokenizerConfig, "");
  JsonFields named;
  for (const Json& object :
       {config, config.has("extra_special_tokens") ? config["extra_special_tokens"] : config}) {
    for (const auto& [key, value] : object.is_object() ? object.members() : Json::Members()) {
      const Json text = value.is_object() && value.has("content") ? value["content"] : value;
      if (key.ends_with("_token") && text.is_string()) named[key] = text;
    }
  }
  return named;
}

Json message_json(const Message& message) {
  constexpr const char* kRoles[] = {"system", "user", "assistant", "tool"};
  Json::Members members = {{"role", kRoles[static_cast<size_t>(message.role)]}};
  if (message.has_content) members.emplace_back("content", message.content);
  if (message.reasoning) members.emplace_back("reasoning_content", *message.reasoning);
  members.insert(members.end(), message.more.begin(), message.more.end());
  return Json::object(members);
}

using Writing = std::function<std::vector<Document>()>;

/// What a format writes around its turns.
struct TurnFrame {
  std::string end_of_turn, answer_start;
  Marks marks;
};

}  // namespace

class ChatFormat::Parts {
 public:
  Parts(const Tokenizer& own, std::optional<TurnFormat> described)
      : tokenizer(own), turns(std::move(described)), templates(own.chat_templates()) {
    if (turns && !has_models_template(own)) templates.clear();
    WG_REQUIRE(turns || templates.contains("default"), "{}", no_chat_format());
    const std::string text = turns ? turns->to_json().dump() : templates.at("default");
    for (const auto& [id, special] : own.added_tokens()) {
      if (special && text.find(own.spelling(id)) != text.npos) spelled_tokens.push_back(own.spelling(id));
    }
  }

  bool mentions(std::string_view word) const {
    return std::ranges::any_of(templates,
                               [&](const auto& each) { return each.second.find(word) != word.npos; });
  }

  const TurnFrame& frame(const std::string& date) {
    const std::lock_guard lock(frame_mutex_);
    if (!frame_) frame_ = turns ? frame_of_turns() : frame_of_template(date);
    return *frame_;
  }

  /// By the turns' text if that can express the conversation, and else by the template.
  Writing write(const Conversation& given, const std::string& date, bool as_prompt) {
    const TurnFrame& around = frame(date);
    const Conversation conversation = around.marks.guarded(given);
    std::string fault = turns ? turns->fault_in(conversation) : "";
    if (turns && fault.empty())
      return [documents = write_turns(conversation.messages, date, as_prompt)] { return documents; };
    if (turns) fault += fmt::format(", which the chat format {} cannot express", excerpt(turns->name));
    WG_REQUIRE(!templates.empty(), "{}", fault);
    return [this, fault, number = post(conversation, date, as_prompt ? nullptr : &around.end_of_turn)] {
      try {
        return collect(number);
      } catch (const NoJinja& lack) {
        if (!turns) throw;
        refuse("{}; {}", fault, lack.what());
      }
    };
  }

  const Tokenizer tokenizer;
  const std::optional<TurnFormat> turns;
  std::map<std::string, std::string> templates;
  std::vector<std::string> spelled_tokens;

 private:
  std::vector<Document> write_turns(std::span<const Message> messages, const std::string& date,
                                    bool as_prompt) const {
    if (as_prompt) return {{.text = turns->prompt(messages, date)}};
    std::vector<Document> documents = turns->render(messages, date);
    // The one published template with generation tags that a format matches has the space before an answer
    // outside them.
    if (turns->name != "mistral" || !mentions("endgeneration")) return documents;
    for (ByteRange& answer : documents.back().answers)
      answer.begin = std::min(answer.begin + turns->answer_start.size(), answer.end);
    return documents;
  }

  JinjaProcess& jinja() {
    const std::lock_guard lock(jinja_mutex_);
    if (!jinja_)
      jinja_.emplace(templates, named_tokens(tokenizer),
                     "the chat template of " + printable(tokenizer.folder().string()));
    return *jinja_;
  }

  /// Without `end_of_turn`, the one text is a prompt.
  int64_t post(const Conversation& conversation, const std::string& date, const std::string* end_of_turn) {
    std::vector<Json> messages;
    std::vector<int64_t> scored;
    for (const Message& message : conversation.messages) {
      for (const auto& member : message.more) {
        WG_REQUIRE(std::ranges::count(kTemplateMessageKeys, member.first) == 0 || mentions(member.first),
                   "has \"{}\" in message {}, which the chat template does not read", member.first,
                   messages.size() + 1);
      }
      if (message.role == Role::assistant && message.scored) scored.push_back(std::ssize(messages));
      messages.push_back(message_json(message));
    }
    Json::Members request = {
        {"messages", messages}, {"variables", Json::object(conversation.variables)}, {"date", date}};
    if (end_of_turn != nullptr)
      request.insert(request.end(), {{"scored", scored}, {"end_of_turn", *end_of_turn}});
    return jinja().post(Json::object(request));
  }

  std::vector<Document> collect(int64_t number) {
    std::vector<Document> documents;
    for (const Json& written : jinja().collect(number)["documents"].elements()) {
      const std::vector<Json> parts = written.elements(), offsets = parts.at(1).elements();
      Document& document = documents.emplace_back(Document{.text = parts[0].as<std::string>()});
      const auto offset = [&](size_t i) {
        return size_t(offsets[i].as_integer(0, std::ssize(document.text)));
      };
      for (size_t i = 0; i + 1 < offsets.size(); i += 2)
        document.answers.push_back({offset(i), offset(i + 1)});
      if (document.answers.empty()) document.answers.push_back({0, 0});
    }
    return documents;
  }

  TurnFrame frame_of_turns() const {
    const std::string text =
        fmt::format("{} {} {} {} {} {} {} {}", turns->start, turns->user.before, turns->user.after,
                    turns->assistant.before, turns->assistant.after, turns->end_of_turn,
                    turns->system.value_or(TurnFormat::Turn()).before, fmt::join(turns->special_tokens, " "));
    return {turns->end_of_turn, turns->answer_start, Marks(tokenizer, text)};
  }

  /// From the text of one round. If the template refuses that, its refusal of a real one will say why.
  TurnFrame frame_of_template(const std::string& date) {
    const std::string answer = "Yes, indeed", none;
    Document round;
    try {
      round = collect(post({{{Role::user, "Is it so?"}, {Role::assistant, answer}}}, date, &none)).back();
    } catch (const TemplateError&) {
      throw;
    } catch (const InputError&) {
      return {"", "", Marks(tokenizer, "")};
    }
    const std::string_view text = round.text;
    const size_t at = std::min(text.rfind(answer), text.size()), begin = std::min(round.answers[0].begin, at);
    TurnFrame found = {"", "", Marks(tokenizer, text)};
    if (trimmed(text.substr(begin, at - begin)).empty()) found.answer_start = text.substr(begin, at - begin);
    const std::map<int32_t, bool> added = tokenizer.added_tokens();
    for (const int32_t id : tokenizer.encode(text.substr(at), Place::inside)) {
      if (found.end_of_turn.empty() && added.contains(id) && !trimmed(tokenizer.token_bytes(id)).empty())
        found.end_of_turn = tokenizer.spelling(id);
    }
    return found;
  }

  std::mutex frame_mutex_, jinja_mutex_;
  std::optional<TurnFrame> frame_;
  std::optional<JinjaProcess> jinja_;
};

ChatFormat::ChatFormat(const Tokenizer& tokenizer, const std::optional<TurnFormat>& turns)
    : parts_(std::make_shared<Parts>(tokenizer, turns)),
      date_(fmt::format("{:%d %b %Y}", fmt::localtime(std::time(nullptr)))) {}

std::string ChatFormat::name() const { return parts_->turns ? parts_->turns->name : kModelsFormat; }

Json ChatFormat::identity() const {
  return parts_->turns ? parts_->turns->to_json() : Json(parts_->templates);
}

std::string ChatFormat::date() const {
  return (parts_->turns ? parts_->turns->uses_date() : parts_->mentions("strftime_now")) ? date_ : "";
}

ChatFormat ChatFormat::on_day(std::string date) const {
  ChatFormat copy = *this;
  copy.date_ = std::move(date);
  return copy;
}

std::vector<Document> ChatFormat::render(const Conversation& conversation) const {
  return begin_rendering(conversation)();
}

Writing ChatFormat::begin_rendering(const Conversation& conversation) const {
  return [kept = parts_, writing = parts_->write(conversation, date_, /*as_prompt=*/false)] {
    std::vector<Document> documents = writing();
    for (Document& document : documents) document.guarded = true;
    return documents;
  };
}

std::vector<int32_t> ChatFormat::prompt_ids(const Conversation& conversation) const {
  return parts_->tokenizer.encode_guarded(
      parts_->write(conversation, date_, /*as_prompt=*/true)().at(0).text);
}

std::string ChatFormat::prompt(std::span<const Message> messages) const {
  return without_guards(
      parts_->write({{messages.begin(), messages.end()}}, date_, /*as_prompt=*/true)().at(0).text);
}

bool ChatFormat::has_marks(std::string_view text) const {
  return std::ranges::any_of(parts_->spelled_tokens,
                             [&](const std::string& token) { return text.find(token) != text.npos; });
}

const std::string& ChatFormat::end_of_turn() const { return parts_->frame(date_).end_of_turn; }
const std::string& ChatFormat::answer_start() const { return parts_->frame(date_).answer_start; }

std::shared_ptr<const ChatFormat> own_chat_format(const Tokenizer& tokenizer) {
  if (!tokenizer.chat_template() || tokenizer.splits_special_tokens()) return nullptr;
  std::optional<TurnFormat> turns = matching_format(tokenizer);
  if (turns && !tokenizer.special_token(turns->end_of_turn)) turns.reset();
  return std::make_shared<ChatFormat>(tokenizer, turns);
}

std::string no_chat_format() {
  return fmt::format(
      "the model has no chat template; give --chat-format with a .jinja file, a JSON file that "
      "describes a format, or one of {}",
      fmt::join(chat_format_names(), ", "));
}

}  // namespace wg::data
