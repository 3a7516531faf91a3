#include <algorithm>

#include <widegrad/apps/data/readers/records.h>
#include <widegrad/core/format.h>

namespace wg::data {

void RecordText::require_fits(size_t size) const {
  WG_REQUIRE(size <= kMaxRecordBytes,
             "{}: line {} starts a record of more than {} bytes, the limit; split it, or close the quote or "
             "bracket that it leaves open",
             stream_.name(), line_, format_count(kMaxRecordBytes));
}

bool RecordText::grow() {
  if (ended_) return false;
  // A reader looks a few bytes past the end of a record.
  constexpr size_t kSlack = 64;
  text_.erase(0, std::exchange(at_, 0));
  const size_t before = text_.size();
  require_fits(before - std::min(before, kSlack));
  while (!ended_ && text_.size() <= std::min(2 * before, kMaxRecordBytes + kSlack))
    ended_ = !reader_.append_to(text_);
  return text_.size() > before;
}

size_t RecordText::end_of_line(size_t from) {
  const auto is_end = [](char c) { return c == '\n' || c == '\r'; };
  do {
    const std::string_view text = rest();
    from = std::find_if(text.begin() + std::min(from, text.size()), text.end(), is_end) - text.begin();
    if (from + 1 < text.size()) return from + (text.substr(from, 2) == "\r\n" ? 2 : 1);
  } while (grow());
  return rest().size();
}

void RecordText::skip(size_t size) {
  const std::string_view text = rest().substr(0, size);
  if (text.empty()) return;
  line_ -= after_cr_ && text[0] == '\n';
  for (size_t at = 0; (at = text.find('\n', at)) != text.npos; ++at) ++line_;
  for (size_t at = 0; (at = text.find('\r', at)) != text.npos; ++at) line_ += text.substr(at, 2) != "\r\n";
  after_cr_ = text.back() == '\r';
  at_ += text.size();
}

}  // namespace wg::data
