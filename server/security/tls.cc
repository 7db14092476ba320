#include "server/security/tls.h"

#include <grpc/grpc_security.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "normd/kernels/status.h"
#include "server/base/mutex.h"

namespace normd::security {
namespace {

enum File : uint8_t { kCert, kKey, kClientCa };

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// Empty unless every one of them is whole.
std::vector<Owned<X509>> ReadCertificates(const std::string& pem) {
  std::vector<Owned<X509>> certificates;
  const Owned<BIO> reader = Reader(pem);
  ERR_clear_error();
  while (X509* certificate = PEM_read_bio_X509(reader.get(), nullptr, nullptr, nullptr))
    certificates.emplace_back(certificate, X509_free);
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) certificates.clear();
  return certificates;
}

// Gives the time at which the first of the chain's certificates expires.
absl::StatusOr<std::time_t> Validate(const std::vector<std::string>& pems) {
  const auto chain = ReadCertificates(pems[kCert]);
  if (chain.empty()) return Invalid("--tls-cert does not hold PEM certificates");
  const auto no_password = [](char*, int, int, void*) { return -1; };
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Reader(pems[kKey]).get(), nullptr, no_password, nullptr),
      EVP_PKEY_free);
  if (key == nullptr) return Invalid("--tls-key does not hold an unencrypted PEM key");
  if (X509_check_private_key(chain[0].get(), key.get()) != 1)
    return Invalid("--tls-key is not the key of --tls-cert");
  const Owned<SSL_CTX> trial(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  std::time_t expiry = std::numeric_limits<std::time_t>::max();
  for (size_t i = 0; i < chain.size(); ++i) {
    const std::string name =
        i == 0 ? "--tls-cert" : absl::StrCat("certificate ", i + 1, " of --tls-cert");
    std::tm end{};
    ASN1_TIME_to_tm(X509_get0_notAfter(chain[i].get()), &end);
    expiry = std::min(expiry, timegm(&end));
    if (expiry <= std::time(nullptr)) return Invalid(name, " has expired");
    if (trial == nullptr || (i == 0 ? SSL_CTX_use_certificate(trial.get(), chain[i].get())
                                    : SSL_CTX_add1_chain_cert(trial.get(), chain[i].get())) != 1)
      return Invalid(name, " is too weak for this system's OpenSSL");
  }
  if (pems.size() > kClientCa && ReadCertificates(pems[kClientCa]).empty())
    return Invalid("--tls-client-ca does not hold PEM certificates");
  return expiry;
}

// gRPC's C++ API has no way in for its C API's reloading credentials.
class CoreCredentials : public grpc::ServerCredentials {
 public:
#if __has_include(<grpc/credentials.h>)
  explicit CoreCredentials(grpc_server_credentials* core) : ServerCredentials(core) {}
#else
  explicit CoreCredentials(grpc_server_credentials* core)
      : core_(core, grpc_server_credentials_release) {}
  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), core_.get());
  }

  const Owned<grpc_server_credentials> core_;
#endif
};

std::vector<std::string> PathsOf(const Options& options) {
  std::vector<std::string> paths = {options.tls_cert, options.tls_key};
  if (!options.tls_client_ca.empty()) paths.push_back(options.tls_client_ca);
  return paths;
}

}  // namespace

struct Tls::State {
  absl::Status Accept(const std::vector<std::string>& contents) {
    const absl::StatusOr<std::time_t> valid_until = Validate(contents);
    ERR_clear_error();
    if (!valid_until.ok()) return valid_until.status();
    expiry = *valid_until;
    const MutexLock lock(mutex);
    pems = contents;
    fresh = true;
    return absl::OkStatus();
  }

  // gRPC calls this before each handshake.
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* self, grpc_ssl_server_certificate_config** config) {
    State& state = *static_cast<State*>(self);
    const MutexLock lock(state.mutex);
    if (!std::exchange(state.fresh, false)) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair{state.pems[kKey].c_str(), state.pems[kCert].c_str()};
    // gRPC aborts on a reload with no roots, even if it asks for no client's certificate.
    *config = grpc_ssl_server_certificate_config_create(
        state.pems[state.mutual ? kClientCa : kCert].c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  bool mutual = false;
  std::atomic<std::time_t> expiry = 0;
  Mutex mutex;
  std::vector<std::string> pems ABSL_GUARDED_BY(mutex);
  bool fresh ABSL_GUARDED_BY(mutex) = false;
};

Tls::Tls(const Options& options)
    : state_(std::make_unique<State>()),
      files_("TLS certificates", PathsOf(options),
             [this](const auto& contents) { return state_->Accept(contents); }) {
  state_->mutual = !options.tls_client_ca.empty();
}

Tls::~Tls() = default;

std::time_t Tls::expiry() const { return state_->expiry; }

absl::StatusOr<std::unique_ptr<Tls>> Tls::Open(const Options& options) {
  std::unique_ptr<Tls> tls(new Tls(options));
  NORMD_RETURN_IF_ERROR(tls->files_.Load());
  return tls;
}

std::shared_ptr<grpc::ServerCredentials> Tls::Credentials() {
  return std::make_shared<CoreCredentials>(grpc_ssl_server_credentials_create_with_options(
      grpc_ssl_server_credentials_create_options_using_config_fetcher(
          state_->mutual ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                         : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
          State::Fetch, state_.get())));
}

}  // namespace normd::security
