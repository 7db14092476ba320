// Normalizes 8 MiB through normd. client/examples/README.md says how to build it.
package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"math"
	"os"
	"time"

	"google.golang.org/grpc"

	pb "example/normdv1"
)

func main() {
	address := "127.0.0.1:50051"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	conn, err := grpc.Dial(address,
		// From gRPC 1.34 there is also WithTransportCredentials(insecure.NewCredentials()).
		grpc.WithInsecure(),
		// gRPC's own limit on a response is 4 MiB.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	const channels, length = 8, 1 << 18
	data := make([]byte, 4*channels*length)
	for i := 0; i < channels*length; i++ {
		binary.LittleEndian.PutUint32(data[4*i:], math.Float32bits(float32(1+i%4)))
	}

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	response, err := pb.NewNormServiceClient(conn).Forward(ctx, &pb.ForwardRequest{
		Norm: &pb.NormDescriptor{Kind: pb.NormKind_NORM_KIND_GROUP, Groups: 2},
		X:    &pb.Tensor{Dtype: pb.DataType_DATA_TYPE_FLOAT32, Shape: []int64{1, channels, length}, Data: data},
	})
	if err != nil {
		log.Fatal(err)
	}
	y := response.Y.Data
	fmt.Printf("%d bytes, ending in", len(y))
	for i := len(y) - 16; i < len(y); i += 4 {
		fmt.Printf(" %.4f", math.Float32frombits(binary.LittleEndian.Uint32(y[i:])))
	}
	fmt.Println()
}
