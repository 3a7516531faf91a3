// An audit as a table, as JSON and as a page.
#pragma once

#include <widegrad/apps/tools/audit/audit.h>

namespace wg::study {

std::string to_text(const train::Audit& audit);
std::string to_json(const train::Audit& audit);
/// `subject` says in a sentence what was audited.
std::string to_html(const train::Audit& audit, std::string_view subject);
bool is_audit_page(std::string_view text);

}  // namespace wg::study
